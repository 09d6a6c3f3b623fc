// Settles each line of standard input through the TypeScript client, with that many callers at once.
import { text } from "node:stream/consumers";
import { ExecutorClient } from "../../clients/typescript/dist/index.js";

const [url, callers] = process.argv.slice(2);
const client = new ExecutorClient(url);
const lines = (await text(process.stdin)).split("\n").values();

async function work() {
  for (const line of lines) {
    const outcome = await client.execute(JSON.parse(line));
    if (outcome.kind !== "success") throw new Error(`the client got ${JSON.stringify(outcome)}`);
  }
}

await Promise.all(Array.from({ length: Number(callers) }, work));
