import type { SettlementStatus } from "./wire.js";

/** The call is on chain. Finalize. */
export type Success = { kind: "success"; settlement: SettlementStatus; txHash: string; blockNumber: bigint };
/** The call mined and reverted. Release. */
export type Reverted = { kind: "reverted"; settlement: SettlementStatus };
/** Another transaction took the nonce. Release. */
export type Dropped = { kind: "dropped"; settlement: SettlementStatus };
/** The call cannot mine, and will not be signed. Release. */
export type Rejected = { kind: "rejected"; settlement: SettlementStatus };
/** An operator released it with no proof, so it may still mine. Release, and do not send it again. */
export type Released = { kind: "released"; settlement: SettlementStatus };
/** The settlement is still open. Keep the reservation, and ask again. */
export type Timeout = { kind: "timeout"; settlement: SettlementStatus };
/** No valid response arrived. The request may or may not have taken effect, so ask again. */
export type Unknown = { kind: "unknown"; cause: string };
/** This request did nothing. That says nothing of an earlier request under the same id. */
export type Refused = { kind: "refused"; status: number; error: string; field?: string };

export type Verdict = Success | Reverted | Dropped | Rejected | Released | Timeout;
export type Outcome = Verdict | Unknown | Refused;
export type Answer<T> = { kind: "ok"; value: T } | Unknown | Refused;

/** Returns the verdict for the state of a settlement or an event. */
export function verdictOf(settlement: SettlementStatus): Verdict {
  const { state, tx_hash, block_number } = settlement;
  switch (state) {
    case "success":
      return tx_hash && block_number
        ? { kind: "success", settlement, txHash: tx_hash, blockNumber: BigInt(block_number) }
        : { kind: "timeout", settlement };
    case "reverted":
    case "dropped":
    case "rejected":
    case "released":
      return { kind: state, settlement };
    default:
      // A state that a newer executor adds is kept too, and fails the next build here.
      state satisfies "queued" | "held" | "pending" | "uncertain";
      return { kind: "timeout", settlement };
  }
}

/** Only a 4xx in the executor's own format is `refused`. Anything else may come from a gateway. */
export async function parseErrorResponse(response: Response): Promise<Refused | Unknown> {
  const { status } = response;
  const { error, field } = (await response.json().catch(() => null)) ?? {};
  if (typeof error !== "string") return { kind: "unknown", cause: `HTTP ${status}` };
  if (status < 400 || status >= 500 || status === 408 || status === 429) {
    return { kind: "unknown", cause: `HTTP ${status}: ${error}` };
  }
  return { kind: "refused", status, error, ...(typeof field === "string" && { field }) };
}
