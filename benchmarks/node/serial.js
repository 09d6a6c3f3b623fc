// The plain way: simulate, send behind a queue, wait for the receipt.
// Only the send is queued. Simulations and waits overlap, and blocks are polled 40 times as often as by default.
import { createPublicClient, createWalletClient, http } from "viem";
import { MATCHING_ADDRESS, abi, account, chain, serve } from "./relay.js";

const transport = http(undefined, { timeout: 600_000 });
const reader = createPublicClient({ chain, transport, pollingInterval: 100 });
const wallet = createWalletClient({ chain, transport, account });

let queue = Promise.resolve();

serve(async (args) => {
  const call = { account, address: MATCHING_ADDRESS, abi, functionName: "verifyAndMatch", args };
  const { request } = await reader.simulateContract(call);
  const sent = queue.then(() => wallet.writeContract(request));
  queue = sent.catch(() => {});
  const hash = await sent;
  const { status, blockNumber } = await reader.waitForTransactionReceipt({ hash, checkReplacement: false });
  return { hash, success: status === "success", blockNumber };
});
