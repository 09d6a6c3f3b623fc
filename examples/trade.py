"""Two traders of a devnet cross an order. Run it in the devnet's directory, with both services up."""

import asyncio
import os
from pathlib import Path

from surefill.devnet import Devnet
from surefill.matcher import MatcherClient, to_text


async def main() -> None:
    url = os.environ.get("MATCHER_URL", "http://127.0.0.1:8080")
    alice, bob, *_ = Devnet.load(Path("devnet.json")).traders
    async with (
        MatcherClient(url, key=alice.key, subaccount_id=alice.subaccount_id) as seller,
        MatcherClient(url, key=bob.key, subaccount_id=bob.subaccount_id) as buyer,
    ):
        await seller.place("BASE-QUOTE", "sell", price="100.5", size="2")
        order = await buyer.place("BASE-QUOTE", "buy", price="100.5", size="2")
        async for message in buyer.stream("trades", "BASE-QUOTE"):
            for trade in message.trades:
                if trade.taker_order_id == order.order_id:
                    print(f"Bought {to_text(trade.size)} at {to_text(trade.price)} in {trade.tx_hash}")
                    return


asyncio.run(asyncio.wait_for(main(), 60))
