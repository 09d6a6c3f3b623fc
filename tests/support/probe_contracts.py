"""Contracts that read their gas, fees and calldata, or share a balance, and an executor that calls them."""

import itertools
import json
from collections import Counter

from surefill_contracts import batcher
from surefill_contracts.abi import compute_selector, format_signature
from surefill_infra.evm.values import ONE, to_hex
from tests.support.chain import GWEI, Chain, derive_address
from tests.support.contracts import get_abi_path, load_test_artifact
from tests.support.waiting import wait_until

FUNCTIONS = {
    "sensitive": [
        "requireGas",
        "skipWithoutGas",
        "burn",
        "divideByFees",
        "vote",
        "credit",
        "ignoreBytes",
        "requireRole",
    ],
    "pool": ["deposit", "spend", "trySpend", "spendAndReturnFalse", "approve", "useApprovals"],
    "token": ["transfer"],
    "oddToken": ["transfer"],
}
SETTINGS = {
    "pool": f'max_value_wei = "{10**6 * ONE}"\n'
    'proof = { trySpend = "Spent", spendAndReturnFalse = "Spent" }'
}
OPEN_STATES = ("queued", "held", "pending", "uncertain")

_numbers = itertools.count(5_000_000)


class ProbeContracts:
    """Each request has a new number as its id and first argument, and `count_runs` shows its effect."""

    def __init__(self, cluster, node):
        self.cluster, self.node, self.net, self.chain = cluster, node, cluster.net, Chain(cluster.net)
        self.addresses = {
            name: self.net.deploy(load_test_artifact(name).encode_deployment()) for name in FUNCTIONS
        }
        self.keys = list(map(derive_address, self.net.executor_keys))
        self.caller = self.net.batcher if cluster.batched else self.keys[0]
        self.executor = None
        for name, functions in FUNCTIONS.items() if cluster.batched else ():
            for entry in load_test_artifact(name).abi:
                if entry["type"] == "function" and entry["name"] in functions:
                    allow = batcher.encode_set_allowed(
                        self.addresses[name], compute_selector(format_signature(entry)), True
                    )
                    self.net.transact(self.net.batcher, allow)

    async def start_executor(self, key_count=1, contract_settings=(), **settings):
        """`contract_settings` replaces entries of `SETTINGS`."""
        file, lines = self.cluster.directory / "probes.toml", SETTINGS | dict(contract_settings)
        file.write_text(
            "".join(
                f'[contracts.{name}]\naddress = "{self.addresses[name]}"\n'
                f"abi = {json.dumps(str(get_abi_path(name)))}\nfunctions = {json.dumps(functions)}\n"
                f"batched = {json.dumps(self.cluster.batched)}\n{lines.get(name, '')}\n"
                for name, functions in FUNCTIONS.items()
            )
        )
        keys = ",".join(self.net.executor_keys[:key_count])
        self.executor = await self.cluster.add_executor(
            CONTRACTS_FILE=file, RPC_URL=self.node.url, PRIVATE_KEY=keys, **settings
        )
        await wait_until(self.executor.has_read_history)
        return self.executor

    def build_request(self, contract, function, *args, **fields):
        number = next(_numbers)
        first = to_hex(number.to_bytes(20)) if function == "transfer" else str(number)
        args = [first, *(arg if isinstance(arg, list) else str(arg) for arg in args)]
        return {"id": str(number), "contract": contract, "function": function, "args": args, **fields}

    def read(self, contract, function, *args):
        return self.net.call_uint(
            self.addresses[contract], load_test_artifact(contract).encode_call(function, *args)
        )

    def transact(self, contract, function, *args):
        return self.net.transact(
            self.addresses[contract], load_test_artifact(contract).encode_call(function, *args)
        )

    def send_first(self, contract, function, *args, fee_wei=200 * GWEI):
        """Pool a transaction of the owner. With the default fee, Anvil mines it before the executor's."""
        owner, data = self.net.owner_key, load_test_artifact(contract).encode_call(function, *args)
        nonce = int(self.net.rpc("eth_getTransactionCount", derive_address(owner), "pending"), 16)
        to = self.addresses[contract]
        self.chain.send(self.chain.sign(owner, nonce, to=to, data=data, gas=200_000, fee=fee_wei))

    def count_runs(self, request):
        return self.read(request["contract"], "runs", int(request["id"]))

    def find_sent(self, request):
        """The distinct transactions that carried `request`."""
        marker = int(request["id"]).to_bytes(20)
        return list(dict.fromkeys(sent for sent in self.node.sent if marker in sent.data))

    async def submit_to_pool(self, request):
        """Pause mining, submit `request`, and return its transaction once that is in the pool."""
        self.chain.pause_automine()
        await self.executor.submit(request)
        [sent, *_] = await wait_until(lambda: self.find_sent(request))
        await wait_until(lambda: self.chain.has_transaction(sent.hash))
        return sent

    async def wait_for_simulations(self, request, count):
        """Wait until `request` has been in this many more requests to the node."""
        marker = f"{int(request['id']):040x}"

        def count_requests():
            return sum(marker in json.dumps(call.params) for call in self.node.calls)

        expected = count_requests() + count
        await wait_until(lambda: count_requests() >= expected)

    async def wait_for_outcomes(self, requests):
        """Mine until every request has a terminal state, and return their records."""
        records = []
        async with self.chain.mine_in_background():
            for request in requests:
                records.append(
                    await wait_until(lambda request=request: self._find_outcome(request), timeout_s=120)
                )
        return records

    async def count_outcomes(self, requests):
        """The number of requests in each terminal state. A rejection must have cost nothing."""
        records = await self.wait_for_outcomes(requests)
        assert not [record for record in records if record["state"] == "rejected" and record["fee_wei"]]
        return Counter(record["state"] for record in records)

    async def _find_outcome(self, request):
        record = await self.executor.get_settlement(request["id"])
        return None if record["state"] in OPEN_STATES else record
