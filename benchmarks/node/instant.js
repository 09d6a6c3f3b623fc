// A node that answers at once and executes nothing, so that a benchmark measures the relay alone.
// Every call succeeds, with the logs that a fill has on the reference venue. It serves one sender.
// Reads of contract state go to a real node at NODE_URL, on which the contracts are deployed.
import { createHash } from "node:crypto";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { createKeccak } from "hash-wasm";
import { fromRlp, toEventSelector, toFunctionSelector } from "viem";
import { WebSocketServer } from "ws";

const { NODE_URL, BATCHER_ADDRESS, SENDER } = process.env;
const [BLOCK_MS, PADDING, FINALITY_BLOCKS] = ["BLOCK_MS", "PADDING", "FINALITY_BLOCKS"].map((name) => Number(process.env[name]));
const [FIRST_BLOCK, STARTED_MS] = [100_000, Date.now()];
const CALL_GAS = 135_000;
const BASE_FEE = "0x4c4b40";
const TIP = "0xf4240";
const OP_FEE_ORACLE = "0x420000000000000000000000000000000000000f";
const SIMULATE = toFunctionSelector("simulate((bytes32,uint256,bytes,address,uint256)[])");
const SETTLED = toEventSelector("Settled(bytes32)");
const TRANSFER = toFunctionSelector("transfer(address,uint256)");
const TRANSFERRED = toEventSelector("Transfer(address,address,uint256)");

const hex = (number) => `0x${number.toString(16)}`;
const word = (number) => number.toString(16).padStart(64, "0");
const zeros = (bytes) => `0x${"00".repeat(bytes)}`;
const nameHash = (name) => `0x${createHash("sha256").update(name).digest("hex")}`;
const keccak = await createKeccak(256);

const pool = new Map();
const mined = new Map();
const blocks = new Map();
const nonces = new Map();
const calls = { total: 0, distinct: new Set() };
let [head, nonce, finalized] = [FIRST_BLOCK, 0, FIRST_BLOCK - 1];

// The key, target and calldata of each item in a call of the Batcher.
function itemsOf(data) {
  const number = (at) => data.readUInt32BE(at + 28);
  return Array.from({ length: number(36) }, (_, index) => {
    const at = 68 + number(68 + 32 * index);
    const call = at + number(at + 64);
    const [key, to] = [`0x${data.toString("hex", at, at + 32)}`, `0x${data.toString("hex", at + 108, at + 128)}`];
    return { key, to, call: data.subarray(call + 32, call + 32 + number(call)) };
  });
}

function send(raw) {
  const bytes = Buffer.from(raw.slice(2), "hex");
  const fields = fromRlp(bytes.subarray(1), "bytes").map((field) => Buffer.from(field));
  const [its, to, data] = [Number(`0x0${fields[1].toString("hex")}`), `0x${fields[5].toString("hex")}`, fields[7]];
  if (its < nonce) throw new Error("nonce too low");
  const hash = `0x${keccak.init().update(bytes).digest()}`;
  pool.set(its, { hash, to, items: to === BATCHER_ADDRESS ? itemsOf(data) : [{ to, call: data }] });
  return hash;
}

function mine() {
  const transactions = [];
  for (head++; pool.has(nonce); pool.delete(nonce++)) {
    const { hash, to, items } = pool.get(nonce);
    for (const { call } of items) calls.distinct.add(createHash("sha1").update(call).digest("base64"));
    calls.total += items.length;
    const transaction = { hash, to, items: items.map(logsOf), number: head, index: transactions.length };
    transactions.push(transaction);
    mined.set(hash, transaction);
  }
  blocks.set(head, transactions);
  nonces.set(head, nonce);
  // Chains finalize many blocks at a time.
  if (head % FINALITY_BLOCKS === 0) finalized = Math.max(finalized, head - FINALITY_BLOCKS);
  const params = { subscription: "0x1", result: header(head) };
  for (const socket of sockets.clients) {
    if (socket.subscribed) socket.send(JSON.stringify({ jsonrpc: "2.0", method: "eth_subscription", params }));
  }
  setTimeout(mine, STARTED_MS + (head + 1 - FIRST_BLOCK) * BLOCK_MS - Date.now());
}

function numberOf(tag) {
  if (tag === "finalized" || tag === "safe") return finalized;
  return tag === "latest" || tag === "pending" ? head : Number(tag);
}

function header(number) {
  const roots = ["sha3Uncles", "stateRoot", "transactionsRoot", "receiptsRoot", "mixHash", "withdrawalsRoot", "parentBeaconBlockRoot"];
  return {
    number: hex(number),
    hash: nameHash(`block ${number}`),
    parentHash: nameHash(`block ${number - 1}`),
    timestamp: hex(Math.floor((STARTED_MS + (number - FIRST_BLOCK) * BLOCK_MS) / 1000)),
    gasLimit: hex(10_000_000_000),
    gasUsed: hex(CALL_GAS * (blocks.get(number) ?? []).reduce((sum, { items }) => sum + items.length, 0)),
    baseFeePerGas: BASE_FEE,
    miner: zeros(20),
    logsBloom: zeros(256),
    ...Object.fromEntries(roots.map((name) => [name, zeros(32)])),
  };
}

// Ours, and then other people's, which have two fills' logs each.
function transactionsOf(number) {
  const ours = blocks.get(number) ?? [];
  const other = (_, at) => ({ hash: nameHash(`${number} ${at}`), to: zeros(20), items: [VENUE_LOGS, VENUE_LOGS], number, index: ours.length + at });
  return [...ours, ...Array.from({ length: PADDING }, other)];
}

const VENUE_LOGS = [6, 3, 3].map((words) => ({ address: zeros(20), topics: [nameHash(`log ${words}`)], data: zeros(32 * words) }));

// The logs of one call: an ERC-20 transfer's or a fill's, and then the Batcher's.
function logsOf({ key, to, call }) {
  const isTransfer = `0x${call.toString("hex", 0, 4)}` === TRANSFER;
  const own = isTransfer ? [{ address: to, topics: [TRANSFERRED, zeros(32), zeros(32)], data: zeros(32) }] : VENUE_LOGS;
  return key ? [...own, { address: BATCHER_ADDRESS, topics: [SETTLED, key], data: "0x" }] : own;
}

function receipt({ hash: transactionHash, to, items, number, index }) {
  const { hash: blockHash, number: blockNumber, timestamp: blockTimestamp } = header(number);
  const transactionIndex = hex(index);
  const logs = items
    .flat()
    .map(({ address, topics, data }, at) => ({
      address, topics, data, blockHash, blockNumber, blockTimestamp, transactionHash, transactionIndex, logIndex: hex(at), removed: false,
    }));
  const gasUsed = hex(CALL_GAS * items.length);
  return {
    type: "0x2", status: "0x1", transactionHash, transactionIndex, blockHash, blockNumber, from: SENDER, to, gasUsed,
    cumulativeGasUsed: gasUsed, effectiveGasPrice: BASE_FEE, contractAddress: null, logsBloom: zeros(256), logs,
  };
}

// What the Batcher's `simulate` returns when every item settles.
function simulation(data) {
  const count = parseInt(data.slice(74, 138), 16);
  const offsets = Array.from({ length: count }, (_, at) => word(32 * count + 160 * at));
  return `0x${word(32)}${word(count)}${offsets.join("")}${[1, CALL_GAS, 0, 128, 0].map(word).join("").repeat(count)}`;
}

function simulateCall({ to, data }) {
  const [isBatch, bytes] = [data.startsWith(SIMULATE), Buffer.from(data.slice(2), "hex")];
  const items = isBatch ? itemsOf(bytes) : [{ to, call: bytes }];
  return { status: "0x1", gasUsed: hex(CALL_GAS * items.length), returnData: isBatch ? simulation(data) : "0x", logs: items.flatMap(logsOf) };
}

async function ask(method, ...params) {
  const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method, params });
  const response = await fetch(NODE_URL, { method: "POST", headers: { "Content-Type": "application/json" }, body });
  const { result, error } = await response.json();
  if (error) throw Object.assign(new Error(), error);
  return result;
}

const METHODS = {
  web3_clientVersion: () => "instant",
  eth_chainId: () => ask("eth_chainId"),
  eth_getCode: (address) => ask("eth_getCode", address, "latest"),
  eth_blockNumber: () => hex(head),
  eth_getBalance: () => hex(10n ** 24n),
  eth_gasPrice: () => BASE_FEE,
  eth_maxPriorityFeePerGas: () => TIP,
  eth_feeHistory: (count) => ({
    oldestBlock: hex(head - Number(count) + 1),
    baseFeePerGas: Array(Number(count) + 1).fill(BASE_FEE),
    gasUsedRatio: Array(Number(count)).fill(0.3),
    reward: Array(Number(count)).fill([TIP]),
  }),
  eth_getTransactionCount: (_, tag) => hex((nonces.get(Math.min(numberOf(tag), head)) ?? 0) + (tag === "pending" ? pool.size : 0)),
  eth_getBlockByNumber(tag) {
    const number = numberOf(tag);
    return number > head ? null : { ...header(number), transactions: transactionsOf(number).map(({ hash }) => hash) };
  },
  eth_getBlockReceipts: (tag) => (numberOf(tag) > head ? null : transactionsOf(numberOf(tag)).map(receipt)),
  eth_getTransactionReceipt: (hash) => (mined.has(hash) ? receipt(mined.get(hash)) : null),
  eth_sendRawTransaction: send,
  eth_estimateGas: ({ data }) => hex(21_000 + 8 * data.length),
  eth_call(call) {
    if (call.to === OP_FEE_ORACLE) return `0x${word(1000)}`;
    return call.data.startsWith(SIMULATE) ? simulation(call.data) : ask("eth_call", call, "latest");
  },
  eth_simulateV1: ({ blockStateCalls }) => blockStateCalls.map((block) => ({ calls: block.calls.map(simulateCall) })),
  eth_subscribe() {
    this.subscribed = true;
    return "0x1";
  },
  eth_unsubscribe() {
    this.subscribed = false;
    return true;
  },
};

async function answer(message, socket) {
  if (Array.isArray(message)) return Promise.all(message.map((call) => answer(call, socket)));
  const { id, method, params = [] } = message;
  if (!Object.hasOwn(METHODS, method)) return { jsonrpc: "2.0", id, error: { code: -32601, message: "method not found" } };
  try {
    return { jsonrpc: "2.0", id, result: await METHODS[method].apply(socket, params) };
  } catch ({ code = -32000, message, data }) {
    return { jsonrpc: "2.0", id, error: { code, message, data } };
  }
}

// A GET tells what has mined. One of /forget starts that count again.
const server = createServer({ keepAliveTimeout: 600_000 }, async (request, response) => {
  if (request.url === "/forget") Object.assign(calls, { total: 0, distinct: new Set() });
  const reply = request.method === "GET" ? { total: calls.total, distinct: calls.distinct.size } : await answer(await json(request));
  response.end(JSON.stringify(reply));
});
const sockets = new WebSocketServer({ server }).on("connection", (socket) =>
  socket.on("message", async (text) => socket.send(JSON.stringify(await answer(JSON.parse(text), socket)))),
);
server.listen({ host: "127.0.0.1", port: Number(process.env.PORT) });
setTimeout(mine, BLOCK_MS);
