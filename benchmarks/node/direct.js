// The fastest relay that viem allows with one fill in each transaction: eth_call, fixed gas and fees, a local nonce,
// JSON-RPC batches, one receipts call a block, and nothing stored. It is told the node's pool limit.
import { encodeFunctionData, keccak256, prepareEncodeFunctionData } from "viem";
import { FEES, MATCHING_ADDRESS as to, abi, account, connect, followBlocks, nextNonce, serve } from "./relay.js";

const POOL_LIMIT = Number(process.env.POOL_LIMIT || Infinity);

const batched = connect({ batch: { batchSize: 100 } });
const verifyAndMatch = prepareEncodeFunctionData({ abi, functionName: "verifyAndMatch" });

const backlog = [];
const pooled = new Map();

function fillPool() {
  for (const waiter of backlog.splice(0, POOL_LIMIT - pooled.size)) {
    pooled.set(waiter.hash, waiter);
    batched.request({ method: "eth_sendRawTransaction", params: [waiter.raw] }).catch(waiter.reject);
  }
}

serve(async (args) => {
  const data = encodeFunctionData({ ...verifyAndMatch, args });
  await batched.request({ method: "eth_call", params: [{ from: account.address, to, data }, "latest"] });
  const raw = await account.signTransaction({ ...FEES, to, data, gas: 1_000_000n, nonce: nextNonce() });
  return new Promise((resolve, reject) => {
    backlog.push({ raw, hash: keccak256(raw), resolve, reject });
    fillPool();
  });
});

await followBlocks(pooled, ({ transactionHash: hash, status, blockNumber }) => {
  pooled.get(hash)?.resolve({ hash, success: status === "0x1", blockNumber: Number(blockNumber) });
  pooled.delete(hash);
  fillPool();
});
