// What the viem relays share: the settings, the node, the request's shape, and `POST /execute`.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { createClient, defineChain, encodeAbiParameters, http, parseAbiParameters, parseGwei, toHex } from "viem";
import { privateKeyToAccount } from "viem/accounts";

export const { RPC_URL, MATCHING_ADDRESS } = process.env;
export const account = privateKeyToAccount(process.env.PRIVATE_KEY);
export const chain = defineChain({ id: Number(process.env.CHAIN_ID), rpcUrls: { default: { http: [RPC_URL] } } });
export const FEES = { chainId: chain.id, maxFeePerGas: parseGwei("20"), maxPriorityFeePerGas: parseGwei("0.01") };

const ARTIFACTS = new URL("../../contracts/surefill_contracts/artifacts/", import.meta.url);
export const abiOf = (contract) => JSON.parse(readFileSync(new URL(`${contract}.json`, ARTIFACTS))).abi;
export const abi = abiOf("Matching");

const OPTIONS = { timeout: 600_000, retryCount: 0, maxResponseBodySize: false };
export const connect = (options) => createClient({ chain, transport: http(undefined, { ...OPTIONS, ...options }) });
export const client = connect();

let nonce = Number(await client.request({ method: "eth_getTransactionCount", params: [account.address, "pending"] }));
export const nextNonce = () => nonce++;

const POLL_MS = 25;
const readHead = async () => Number(await client.request({ method: "eth_blockNumber" }));

// Hands over every receipt of each new block. While nothing is `waiting`, it only notes the head once a second.
export async function followBlocks(waiting, onReceipt) {
  const receiptsOf = (number) => client.request({ method: "eth_getBlockReceipts", params: [toHex(number)] });
  let seen = await readHead();
  for (let polls = 0; ; polls++) {
    await sleep(POLL_MS);
    if (!waiting.size && polls % (1000 / POLL_MS)) continue;
    const head = await readHead();
    const numbers = Array.from({ length: Math.max(head - seen, 0) }, () => ++seen);
    if (waiting.size) (await Promise.all(numbers.map(receiptsOf))).flat().forEach(onReceipt);
  }
}

const ORDER_DATA = parseAbiParameters("(uint256, uint256, (uint256, uint256, int256, uint256)[], bytes)");

function argumentsOf({ actions, signatures, order_data: order }) {
  const fills = order.fill_details.map((f) => [f.filled_account, f.amount_filled, f.price, f.fee].map(BigInt));
  const orderData = [BigInt(order.taker_account), BigInt(order.taker_fee), fills, order.manager_data];
  return [
    actions.map((a) => [BigInt(a.subaccount_id), BigInt(a.nonce), a.module, a.data, BigInt(a.expiry), a.owner, a.signer]),
    signatures,
    encodeAbiParameters(ORDER_DATA, [orderData]),
  ];
}

// `settle` takes the arguments of verifyAndMatch and gives {hash, success, blockNumber}.
export function serve(settle) {
  const server = createServer({ requestTimeout: 0, keepAliveTimeout: 600_000 }, async (request, response) => {
    let reply = {};
    try {
      if (request.method === "POST") {
        const { hash, success, blockNumber } = await settle(argumentsOf(await json(request)));
        const status = success ? "success" : "reverted";
        reply = { accepted: success, tx_hash: hash, receipt_status: status, block_number: `${blockNumber}` };
      }
    } catch (error) {
      response.statusCode = 500;
      reply = { error: error.shortMessage ?? error.message };
    }
    response.end(JSON.stringify(reply));
  });
  server.listen({ host: "127.0.0.1", port: Number(process.env.PORT), backlog: 16384 });
}
