// The fastest relay that viem allows through the Batcher: groups as large as a transaction takes, one eth_call a
// group, fixed gas and fees, a local nonce, one receipts call a block, and nothing stored.
import { randomUUID } from "node:crypto";
import { decodeFunctionResult, encodeFunctionData, prepareEncodeFunctionData, toEventSelector } from "viem";
import { FEES, MATCHING_ADDRESS, abi, abiOf, account, client, followBlocks, nextNonce, serve } from "./relay.js";

const { BATCHER_ADDRESS: to } = process.env;
const LINGER_MS = 200;
const MAX_BYTES = 127 * 1024;
const ITEM_BYTES = 8 * 32;
const ITEM_GAS = 500_000n;
const TRANSACTION_GAS = 2n ** 24n;
const STATUS_SETTLED = 1;
const SETTLED = toEventSelector("Settled(bytes32)");

const batcher = abiOf("Batcher");
const verifyAndMatch = prepareEncodeFunctionData({ abi, functionName: "verifyAndMatch" });
const [settle, simulate] = ["settle", "simulate"].map((functionName) =>
  prepareEncodeFunctionData({ abi: batcher, functionName }),
);

const waiting = new Map();
let [group, groupBytes, flushedAt, timer] = [[], 0, 0, undefined];

// A full group goes at once, and so does a fill after a quiet spell. Otherwise a group waits to grow.
function flush() {
  const items = group;
  clearTimeout(timer);
  [group, groupBytes, flushedAt] = [[], 0, Date.now()];
  send(items).catch((error) => items.forEach(({ key }) => waiting.get(key)?.reject(error)));
}

async function send(items) {
  let data = encodeFunctionData({ ...simulate, args: [items] });
  const returned = await client.request({ method: "eth_call", params: [{ from: account.address, to, data }, "latest"] });
  const results = decodeFunctionResult({ abi: batcher, functionName: "simulate", data: returned });
  const passed = items.filter(({ key }, at) => {
    if (results[at].status === STATUS_SETTLED) return true;
    waiting.get(key).reject(new Error("it failed in simulation"));
    waiting.delete(key);
  });
  if (!passed.length) return;
  // Both functions take the same argument, so it is encoded again only if an item has dropped out.
  data = passed.length < items.length ? encodeFunctionData({ ...settle, args: [passed] }) : settle.functionName + data.slice(10);
  const raw = await account.signTransaction({ ...FEES, to, data, gas: TRANSACTION_GAS, nonce: nextNonce() });
  await client.request({ method: "eth_sendRawTransaction", params: [raw] });
}

serve((args) => {
  const call = encodeFunctionData({ ...verifyAndMatch, args });
  const key = `0x${randomUUID().replaceAll("-", "").padEnd(64, "0")}`;
  const bytes = call.length / 2 + ITEM_BYTES;
  if (groupBytes + bytes > MAX_BYTES) flush();
  if (!group.length) timer = setTimeout(flush, flushedAt + LINGER_MS - Date.now());
  group.push({ key, gas: ITEM_GAS, call, to: MATCHING_ADDRESS, value: 0n });
  groupBytes += bytes;
  return new Promise((resolve, reject) => waiting.set(key, { resolve, reject }));
});

await followBlocks(waiting, ({ transactionHash: hash, blockNumber, logs }) => {
  for (const { address, topics } of logs) {
    if (address !== to) continue;
    waiting.get(topics[1])?.resolve({ hash, success: topics[0] === SETTLED, blockNumber: Number(blockNumber) });
    waiting.delete(topics[1]);
  }
});
