export { ExecutorClient, type ClientOptions } from "./client.js";
export { type FeedItem } from "./feed.js";
export type * from "./outcomes.js";
export { verdictOf } from "./outcomes.js";
export * from "./signing.js";
export * from "./wire.js";
