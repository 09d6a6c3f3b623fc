"""Pays out a token through the executor. Run it in the devnet's directory, with `surefill executor` up."""

import asyncio
import json
import os
from pathlib import Path

from web3 import Web3

from surefill import ExecutorClient, client

ALICE = "0xfB6916095ca1df60bB79Ce92cE3Ea74c37c5d359"

address = Web3.to_checksum_address(json.loads(Path("devnet.json").read_text())["token"])
token = Web3().eth.contract(address, abi=json.loads(Path("Token.json").read_text()))


async def main() -> None:
    async with ExecutorClient(os.environ.get("EXECUTOR_URL", "http://127.0.0.1:8081")) as executor:
        # However often this runs, the id makes it one payment.
        outcome = await executor.call(token.functions.transfer(ALICE, 5_000_000), id="payout-1")
    print(f"Paid in {outcome.tx_hash}" if isinstance(outcome, client.Success) else outcome)


asyncio.run(main())
