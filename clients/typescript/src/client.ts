import { type FeedItem, followFeed, sleep } from "./feed.js";
import { type Answer, type Outcome, type Refused, type Unknown, parseErrorResponse, verdictOf } from "./outcomes.js";
import { JOURNAL_CHANGED, POSITION_HEADER, selectNewestPosition } from "./position.js";
import type { ExecuteReply, Lookup, Request, SettlementRecord, Submitted } from "./wire.js";

export interface ClientOptions {
  /** The executor's `API_TOKEN`. */
  token?: string;
  /** Added to whatever wait a method asks for. The default is 10 s. */
  timeoutMs?: number;
  /** The delays between retries of a request that got no response. The default outlasts a restart. */
  retryPausesMs?: readonly number[];
  /** Called when the journal was restored or replaced. The default logs a warning. */
  onJournalChange?: (refused: Refused) => void;
}

interface HttpRequest {
  method: "GET" | "POST";
  path: string;
  body?: string;
  waitMs?: number;
  /** A field that the executor's response has, and a gateway's lacks. */
  requiredField: "state" | "settlements";
}

/**
 * No method throws for the network: `unknown` is a result of its own. A request that gets no
 * response is retried under the same id.
 *
 * The client sends the newest `position` that it has seen. A journal that was restored or replaced rejects
 * it. The client then calls `onJournalChange` and retries the request without the position. That is safe,
 * since the executor reads from the chain what its journal has lost.
 */
export class ExecutorClient {
  position: string | undefined;
  readonly #url: string;
  readonly #headers: Record<string, string>;
  readonly #options: ClientOptions;

  constructor(url: string, options: ClientOptions = {}) {
    const { username, password } = new URL(url);
    if (username || password) throw new TypeError("give the token as an option, and not in the URL");
    this.#url = url.replace(/\/+$/, "").replace(/\/execute$/, "");
    this.#headers = options.token ? { Authorization: `Bearer ${options.token}` } : {};
    this.#options = options;
  }

  /** Settles one trade, call or action. It waits for `waitMs`, or the executor's bound if less. */
  async execute(request: Request, { waitMs = 60_000 } = {}): Promise<Outcome> {
    const path = "order_data" in request ? "/execute" : "actions" in request ? "/v1/actions" : "/v1/calls";
    const body = toJson(request);
    const result = await this.#sendWithRetries<ExecuteReply>({ method: "POST", path, body, waitMs, requiredField: "state" });
    return result.kind === "ok" ? verdictOf(result.value) : result;
  }

  /** Stores all of them or none, without waiting. For a known id it returns the stored settlement. */
  async submit(settlements: readonly Request[]): Promise<Answer<Submitted>> {
    const body = toJson({ settlements });
    return this.#sendWithRetries({ method: "POST", path: "/v1/settlements", body, requiredField: "settlements" });
  }

  /** A 404 proves nothing, since the request may be in transit. Cancel the id to make sure. */
  async get(id: string, { waitMs = 0 } = {}): Promise<Answer<SettlementRecord>> {
    return this.#sendWithRetries({ method: "GET", path: buildSettlementPath(id), waitMs, requiredField: "state" });
  }

  /** Reads up to 1,000 settlements and changes nothing, whereas posting a held id releases it. */
  async lookUp(ids: readonly string[]): Promise<Answer<Lookup>> {
    return this.#sendWithRetries({ method: "POST", path: "/v1/lookup", body: toJson({ ids }), requiredField: "settlements" });
  }

  /** Rejects what is unsigned, starts cancelling what is signed, and leaves a tombstone for a new id. */
  async cancel(id: string): Promise<Answer<SettlementRecord>> {
    return this.#sendWithRetries({ method: "POST", path: `${buildSettlementPath(id)}/cancel`, requiredField: "state" });
  }

  /** Records that you have booked a success which no waiting request reported. */
  async acknowledge(id: string): Promise<Answer<SettlementRecord>> {
    return this.#sendWithRetries({ method: "POST", path: `${buildSettlementPath(id)}/acknowledge`, requiredField: "state" });
  }

  /**
   * The events after the one at `position`, or all that are kept. It reconnects by itself, and ends only
   * on `signal` or after a `refused`, such as for a wrong token.
   */
  follow({ position, signal }: { position?: string; signal?: AbortSignal } = {}): AsyncGenerator<FeedItem> {
    return followFeed(`${this.#url}/v1/events`, this.#headers, position, signal);
  }

  async #sendWithRetries<T>(request: HttpRequest): Promise<Answer<T>> {
    const deadline = performance.now() + this.#getTimeoutMs(request);
    let result = await this.#sendWithPosition<T>(request);
    let lastUnknown: Unknown | undefined;
    for (const delayMs of this.#options.retryPausesMs ?? [100, 500, 1000, 2000, 4000]) {
      if (result.kind !== "unknown" || performance.now() + delayMs >= deadline) break;
      lastUnknown = result;
      await sleep(delayMs);
      result = await this.#sendWithPosition<T>(request);
    }
    if (result.kind === "refused" && lastUnknown) {
      // The earlier attempt may have taken effect, so `refused` would be incorrect.
      return { kind: "unknown", cause: `${lastUnknown.cause}, and then HTTP ${result.status}: ${result.error}` };
    }
    return result;
  }

  async #sendWithPosition<T>(request: HttpRequest): Promise<Answer<T>> {
    const trackedPosition = this.position;
    const result = await this.#send<T>(request, trackedPosition);
    if (!trackedPosition || result.kind !== "refused" || result.status !== JOURNAL_CHANGED) return result;
    if (this.position === trackedPosition) {
      this.position = undefined;
      (this.#options.onJournalChange ?? logJournalChange)(result);
    }
    return this.#send(request);
  }

  async #send<T>(request: HttpRequest, position?: string): Promise<Answer<T>> {
    const query = request.waitMs === undefined ? "" : `?wait_ms=${request.waitMs}`;
    try {
      const response = await fetch(this.#url + request.path + query, {
        method: request.method,
        body: request.body,
        headers: {
          "Content-Type": "application/json",
          ...this.#headers,
          ...(position && { [POSITION_HEADER]: position }),
        },
        redirect: "error",
        signal: AbortSignal.timeout(this.#getTimeoutMs(request)),
      });
      if (!response.ok) return await parseErrorResponse(response);
      const value = await response.json();
      if (!value?.[request.requiredField]) return { kind: "unknown", cause: "the reply is not the executor's" };
      if (value.position) this.position = selectNewestPosition(this.position, value.position);
      return { kind: "ok", value };
    } catch (error) {
      // The message is left out, since it may quote the token.
      return { kind: "unknown", cause: error instanceof Error ? getErrorCause(error) : "the request failed" };
    }
  }

  #getTimeoutMs(request: HttpRequest): number {
    return (this.#options.timeoutMs ?? 10_000) + (request.waitMs ?? 0);
  }
}

const buildSettlementPath = (id: string) => `/v1/settlements/${encodeURIComponent(id)}`;
const getErrorCause = (error: Error) => (error.cause as { code?: string } | undefined)?.code ?? error.name;
const logJournalChange = (refused: Refused) => console.warn(`The executor's journal changed: ${refused.error}`);

/** A bigint is encoded as a decimal string. A number that has already lost digits is an error. */
function toJson(body: unknown): string {
  return JSON.stringify(body, (name, value) => {
    if (typeof value === "number" && !Number.isSafeInteger(value)) {
      throw new RangeError(`${name}: ${value} is not an exact integer; use a bigint or a decimal string`);
    }
    return typeof value === "bigint" ? value.toString() : value;
  });
}
