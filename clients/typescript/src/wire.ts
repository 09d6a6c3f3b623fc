/** Requests, replies and events. `schema.ts` is generated from the executor's OpenAPI document. */

import type { components } from "./schema.js";

type Schemas = components["schemas"];

export type TradeRequest = Schemas["TradeRequest"];
export type CallRequest = Schemas["CallRequest"];
export type ActionRequest = Schemas["ActionRequest"];
export type Request = TradeRequest | CallRequest | ActionRequest;

export type Action = Schemas["Action"];
export type State = Schemas["State"];
export type Event = Schemas["Event"];
export type ExecuteReply = Schemas["ExecuteReply"];
export type Lookup = Schemas["Lookup"];
export type Settlement = Schemas["Settlement"];
export type SettlementRecord = Schemas["SettlementRecord"];
export type Submitted = Schemas["Submitted"];

/** What every reply and event says about a settlement. */
export type SettlementStatus = Pick<Settlement, keyof Settlement & keyof Event & keyof ExecuteReply>;
