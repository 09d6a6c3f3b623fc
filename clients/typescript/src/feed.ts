import { parseErrorResponse, type Refused } from "./outcomes.js";
import { JOURNAL_CHANGED, POSITION_HEADER, parsePosition } from "./position.js";
import type { Event } from "./wire.js";

/**
 * A `gap` says that the feed cannot resume from your position, and restarts at the oldest retained event.
 * The journal was restored or replaced, or events were pruned. Call `lookUp` for every open request,
 * and post again those that are unknown or held and still required.
 */
export type FeedItem = { kind: "event"; event: Event } | { kind: "gap"; cause: string } | Refused;

const PRUNED = 410;
const RECONNECT_DELAY_MS = 500;
/** The stream has a heartbeat every 5 s. */
const READ_TIMEOUT_MS = 15_000;

export const sleep = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

export async function* followFeed(
  url: string,
  headers: Record<string, string>,
  position?: string,
  signal?: AbortSignal,
): AsyncGenerator<FeedItem> {
  while (!signal?.aborted) {
    const cursor = position && { "Last-Event-ID": `${parsePosition(position).seq}`, [POSITION_HEADER]: position };
    for await (const item of readStream(url, { ...headers, ...cursor }, signal)) {
      if (item.kind === "event") {
        position = item.event.position;
        yield item;
      } else if (position && (item.status === JOURNAL_CHANGED || item.status === PRUNED)) {
        position = undefined;
        yield { kind: "gap", cause: item.error };
      } else {
        yield item;
        return;
      }
    }
    await sleep(RECONNECT_DELAY_MS);
  }
}

/** Yields the events of one connection, and returns without throwing on any network error. */
async function* readStream(
  url: string,
  headers: Record<string, string>,
  signal?: AbortSignal,
): AsyncGenerator<Exclude<FeedItem, { kind: "gap" }>> {
  const connection = new AbortController();
  const abortConnection = () => connection.abort();
  const withReadTimeout = <T>(promise: Promise<T>) => {
    const timer = setTimeout(abortConnection, READ_TIMEOUT_MS);
    return promise.finally(() => clearTimeout(timer));
  };
  signal?.addEventListener("abort", abortConnection);
  try {
    const response = await withReadTimeout(fetch(url, { headers, redirect: "error", signal: connection.signal }));
    if (!response.ok || !response.body) {
      const failure = await withReadTimeout(parseErrorResponse(response));
      if (failure.kind === "refused") yield failure;
      return;
    }
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let partialLine = "", chunk; !(chunk = await withReadTimeout(reader.read())).done; ) {
      const lines = (partialLine + chunk.value).split("\n");
      partialLine = lines.pop() ?? "";
      for (const line of lines.filter((candidate) => candidate.startsWith("data:"))) {
        const event: Event = JSON.parse(line.slice(5));
        parsePosition(event.position);
        yield { kind: "event", event };
      }
    }
  } catch {
    // The caller resumes after the last event that it received.
  } finally {
    signal?.removeEventListener("abort", abortConnection);
    abortConnection();
  }
}
