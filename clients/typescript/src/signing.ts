/** Signs Derive's orders and other actions. The key stays with your own wallet library. */

import type { Action } from "./wire.js";

export type Hex = `0x${string}`;

const ACTION_TYPES = {
  Action: [
    { name: "subaccountId", type: "uint256" },
    { name: "nonce", type: "uint256" },
    { name: "module", type: "address" },
    { name: "data", type: "bytes" },
    { name: "expiry", type: "uint256" },
    { name: "owner", type: "address" },
    { name: "signer", type: "address" },
  ],
} as const;

export interface Venue {
  chainId: number;
  matching: Hex;
}

export interface ActionTerms {
  module: Hex;
  subaccountId: bigint;
  nonce: bigint;
  /** In Unix seconds. */
  expiry: bigint;
  /** Required when the signer is a session key. */
  owner?: Hex;
}

/** Prices, amounts and fees have 18 decimals. */
export interface Order extends ActionTerms {
  asset: Hex;
  subId?: bigint;
  isBid: boolean;
  limitPrice: bigint;
  amount: bigint;
  /** The highest fee for each unit filled. */
  worstFee: bigint;
}

export interface TypedAction {
  domain: { name: string; version: string; chainId: number; verifyingContract: Hex };
  types: typeof ACTION_TYPES;
  primaryType: "Action";
  message: Required<ActionTerms> & { data: Hex; signer: Hex };
}

/** A viem account fits as it is. */
export interface Signer {
  address: Hex;
  signTypedData(typedData: TypedAction): Promise<Hex>;
}

export interface SignedAction {
  action: Action;
  signature: Hex;
}

export async function signOrder(signer: Signer, venue: Venue, order: Order): Promise<SignedAction> {
  const words = [
    encodeWord("asset", parseAddress(order.asset)),
    encodeWord("subId", order.subId ?? 0n),
    encodeWord("limitPrice", order.limitPrice, BigInt.asIntN),
    encodeWord("amount", order.amount, BigInt.asIntN),
    encodeWord("worstFee", order.worstFee),
    encodeWord("subaccountId", order.subaccountId),
    encodeWord("isBid", order.isBid ? 1n : 0n),
  ];
  return signAction(signer, venue, { ...order, data: `0x${words.join("")}` });
}

/** `data` is what the module reads, ABI-encoded. */
export async function signAction(
  signer: Signer,
  venue: Venue,
  { subaccountId, nonce, module, data, expiry, owner = signer.address }: ActionTerms & { data: Hex },
): Promise<SignedAction> {
  const shared = { module, data, owner, signer: signer.address };
  const signature = await signer.signTypedData({
    domain: { name: "Matching", version: "1.0", chainId: venue.chainId, verifyingContract: venue.matching },
    types: ACTION_TYPES,
    primaryType: "Action",
    message: { ...shared, subaccountId, nonce, expiry },
  });
  const action = { ...shared, subaccount_id: `${subaccountId}`, nonce: `${nonce}`, expiry: `${expiry}` };
  return { action, signature };
}

function parseAddress(address: Hex): bigint {
  if (!/^0x[0-9a-f]{40}$/i.test(address)) throw new TypeError("asset must be 0x and 40 hex digits");
  return BigInt(address);
}

function encodeWord(name: string, value: bigint, wrap = BigInt.asUintN): string {
  if (wrap(256, value) !== value) throw new RangeError(`${name} is out of range`);
  return BigInt.asUintN(256, value).toString(16).padStart(64, "0");
}
