// Settles each JSON request on standard input, and prints what to do about it. It follows the event feed
// meanwhile, since a reorg can change an outcome that was already reported.

import { createInterface } from "node:readline";
import { ExecutorClient, type Outcome, type Request, verdictOf } from "surefill";

const executor = new ExecutorClient(process.env.EXECUTOR_URL ?? "http://127.0.0.1:8081", {
  token: process.env.API_TOKEN,
});

// The compiler finds a missing case.
function chooseAction(outcome: Outcome): string {
  switch (outcome.kind) {
    case "success":
      return `finalize ${outcome.txHash}`;
    case "reverted":
    case "dropped":
    case "rejected":
      return `release ${outcome.kind}`;
    case "released":
      return "abandon released"; // There is no proof, so it must not be sent again.
    case "timeout":
    case "unknown":
      return `keep ${outcome.kind}`;
    case "refused":
      return `keep refused ${outcome.error}`;
  }
}

async function followCorrections(signal: AbortSignal): Promise<void> {
  // An engine stores `event.position` with each event's effect, and passes it here after a restart.
  for await (const item of executor.follow({ signal })) {
    if (item.kind === "refused") throw new Error(item.error);
    if (item.kind === "gap") console.log("gap: look up every open request");
    else if (item.event.type === "corrected") console.log(item.event.id, "corrected", chooseAction(verdictOf(item.event)));
  }
}

const controller = new AbortController();
const feedTask = followCorrections(controller.signal);
for await (const line of createInterface({ input: process.stdin })) {
  const request: Request = JSON.parse(line);
  console.log(request.id, chooseAction(await executor.execute(request)));
}
controller.abort();
await feedTask;
