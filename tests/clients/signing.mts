// Signs two orders with viem accounts and settles them. It also tries the methods that the example leaves out.

import assert from "node:assert/strict";
import { ExecutorClient, type TradeRequest, signOrder, verdictOf } from "surefill";
import { privateKeyToAccount } from "viem/accounts";

const ONE = 10n ** 18n;
const { url, chainId, matching, module, asset, traders } = JSON.parse(process.argv[2]);
const executor = new ExecutorClient(url);

const sign = (trader: number, isBid: boolean, worstFee = 0n) =>
  signOrder(
    privateKeyToAccount(traders[trader].key),
    { chainId, matching },
    {
      ...{ module, asset, isBid, worstFee, nonce: 7n, expiry: 4102444800n, limitPrice: 100n * ONE, amount: ONE },
      subaccountId: BigInt(traders[trader].subaccountId),
    },
  );
const [bid, ask] = [await sign(0, true), await sign(1, false)];
const trade: TradeRequest = {
  id: "signed/in typescript?",
  market: "BASE-QUOTE",
  asset_address: asset,
  module_address: module,
  taker_order_id: "bid",
  maker_order_id: "ask",
  actions: [bid.action, ask.action],
  signatures: [bid.signature, ask.signature],
  order_data: {
    taker_account: bid.action.subaccount_id,
    taker_fee: "0",
    fill_details: [{ filled_account: ask.action.subaccount_id, amount_filled: `${ONE}`, price: `${100n * ONE}`, fee: "0" }],
  },
};
const count = { id: "count", contract: "counter", function: "increment", args: [2n ** 200n], depends_on: [trade.id!] };

assert.equal((await executor.submit([trade, count])).kind, "ok");
const counted = await executor.execute(count);
assert(counted.kind === "success");
assert.equal(counted.settlement.logs?.[0].args?.id, `${2n ** 200n}`);
const stored = await executor.get(trade.id!, { waitMs: 1000 });
assert(stored.kind === "ok" && verdictOf(stored.value).kind === "success");
assert.equal((await executor.acknowledge(trade.id!)).kind, "ok");
const cancelled = await executor.cancel("never sent");
assert(cancelled.kind === "ok" && cancelled.value.reason === "tombstone");

await assert.rejects(executor.execute({ ...count, args: [2 ** 60] }), /not an exact integer/);
await assert.rejects(sign(0, true, -1n), /worstFee is out of range/);
