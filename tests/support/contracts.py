"""Sample contracts that are unrelated to Derive, and calls whose effect can be read from the chain."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import eth_abi

from surefill.devnet import DevChain
from surefill.devnet.chain import derive_address
from surefill_contracts import batcher
from surefill_contracts.abi import compute_selector, format_signature
from surefill_contracts.compiled import ARTIFACT_DIRECTORY, load_artifact
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, keccak, to_hex

ARTIFACTS = Path(__file__).parent / "artifacts"
FUNCTIONS = {
    "counter": ["increment(uint256)", "add(uint256)", "add(uint256,uint8)"],
    "token": ["transfer"],
    "payouts": ["pay"],
    "exchange": ["matchOrders", "deposit"],
}
EXTRA_SETTINGS = {"payouts": 'proof = { pay = "Paid" }', "exchange": f'max_value_wei = "{ONE}"'}

_ORDER = "(address,(address,uint256),bool,int128,uint128,bytes32)"
_BUYER, _SELLER = Key(b"\x0b" * 32), Key(b"\x05" * 32)
_numbers = itertools.count(1_000_000)


def load_test_artifact(name):
    return load_artifact(get_abi_path(name).stem, get_abi_path(name).parent)


def get_abi_path(name):
    return (ARTIFACT_DIRECTORY if name == "token" else ARTIFACTS) / f"{name[0].upper()}{name[1:]}.json"


def create_gas_burning_wallet(net, trader, simulation_gas=9_000_000):
    """Create a funded wallet that uses `simulation_gas` in a simulation, and all gas when mined."""
    return net.create_wallet(trader, load_test_artifact("GasBurningWallet").encode_deployment(simulation_gas))


def create_gas_sensitive_wallet(net, trader):
    """Create a funded wallet whose signatures are valid only when checked with at most 1M gas."""
    return net.create_wallet(trader, load_test_artifact("GasSensitiveWallet").encode_deployment())


@dataclass(frozen=True)
class SampleCall:
    """Like `Trade`: the contract would accept a duplicate, and `count_fills()` would show it."""

    id: str
    body: dict
    """For `POST /v1/calls`, by name and arguments."""
    to: str
    data: bytes
    value: int
    count_fills: Callable[[], float]


@dataclass(frozen=True)
class SampleContracts:
    net: DevChain
    counter: str
    token: str
    payouts: str
    exchange: str

    @classmethod
    def deploy(cls, net):
        """Deploy the contracts, authorise the executor keys and the Batcher, and allowlist the functions."""
        callers = [
            *map(derive_address, net.executor_keys),
            *([net.batcher] if hasattr(net, "batcher") else []),
        ]
        token = net.deploy(load_test_artifact("token").encode_deployment())
        contracts = cls(
            net,
            counter=net.deploy(load_test_artifact("counter").encode_deployment()),
            token=token,
            payouts=net.deploy(load_test_artifact("payouts").encode_deployment(token, callers)),
            exchange=net.deploy(load_test_artifact("exchange").encode_deployment(callers)),
        )
        contracts.transact("token", "mint", [contracts.payouts, *callers], 10**9 * ONE)
        if hasattr(net, "batcher") and batcher.encode_version().hex() in net.rpc(
            "eth_getCode", net.batcher, "latest"
        ):
            for name, function in contracts.list_selectors():
                net.transact(
                    net.batcher, batcher.encode_set_allowed(getattr(contracts, name), function, True)
                )
        return contracts

    @staticmethod
    def list_selectors():
        for name, functions in FUNCTIONS.items():
            for entry in load_test_artifact(name).abi:
                if entry["type"] == "function" and {entry["name"], format_signature(entry)} & set(functions):
                    yield name, compute_selector(format_signature(entry))

    def write(self, file, *, batched=False, **extra):
        """Write a `contracts.toml` and return its path. `counter="key = 1"` adds lines to that table."""
        tables = (
            f'[contracts.{name}]\naddress = "{getattr(self, name)}"\n'
            f"abi = {json.dumps(str(get_abi_path(name)))}\nfunctions = {json.dumps(functions)}\n"
            f"batched = {json.dumps(batched)}\n{(EXTRA_SETTINGS | extra).get(name, '')}\n"
            for name, functions in FUNCTIONS.items()
        )
        file.write_text("\n".join(tables))
        return file

    def read(self, contract, function, *args):
        return self.net.call_uint(
            getattr(self, contract), load_test_artifact(contract).encode_call(function, *args)
        )

    def transact(self, contract, function, *args):
        """Send a transaction as the owner, such as `("counter", "setPaused", True)`."""
        return self.net.transact(
            getattr(self, contract), load_test_artifact(contract).encode_call(function, *args)
        )

    def build_increment(self):
        number = next(_numbers)
        return self._build_call(
            number, "counter", "increment", [number], lambda: self.read("counter", "counts", number)
        )

    def build_payout(self, amount=ONE):
        number = next(_numbers)
        to = to_hex(number.to_bytes(20))
        return self._build_call(
            number,
            "payouts",
            "pay",
            [to, amount, f"payout {number}"],
            self._build_transfer_counter(to, amount),
        )

    def build_transfer(self, amount=ONE):
        """Build a transfer of the caller's tokens. It has no proof event."""
        number = next(_numbers)
        to = to_hex(number.to_bytes(20))
        return self._build_call(
            number, "token", "transfer", [to, amount], self._build_transfer_counter(to, amount)
        )

    def build_match(self, makers=2):
        """Build a match of one unit against each maker. The orders are large enough for ten such matches."""
        number = next(_numbers)
        taker, taker_hash = self._sign_order(_BUYER, True, 10 * makers, number << 16)
        asks = [
            self._sign_order(_SELLER, False, 10, (number << 16) + 1 + index)[0] for index in range(makers)
        ]
        args = [taker, asks, [1] * makers]
        return self._build_call(
            number,
            "exchange",
            "matchOrders",
            args,
            lambda: self.read("exchange", "filled", taker_hash) / makers,
        )

    def build_deposit(self, value=1_000):
        number = next(_numbers)
        account = number.to_bytes(32)
        return self._build_call(
            number,
            "exchange",
            "deposit",
            [account],
            lambda: self.read("exchange", "deposits", account) / value,
            value,
        )

    def build_all_calls(self):
        """Build one new call of each kind."""
        return [
            self.build_increment(),
            self.build_payout(),
            self.build_transfer(),
            self.build_match(),
            self.build_deposit(),
        ]

    def _build_transfer_counter(self, to, amount):
        return lambda: self.read("token", "balanceOf", to) / amount

    def _sign_order(self, key, is_buy, size, salt):
        order = (key.address, (self.token, 7), is_buy, -25, size, salt.to_bytes(32))
        order_hash = keccak(eth_abi.encode(["address", _ORDER], [self.exchange, order]))
        return (order, key.sign(order_hash)), order_hash

    def _build_call(self, number, contract, function, args, count_fills, value=0):
        id = f"{function}-{number}"
        body = {"id": id, "contract": contract, "function": function, "args": _to_json(args)}
        body |= {"value": str(value)} if value else {}
        return SampleCall(
            id,
            body,
            getattr(self, contract),
            load_test_artifact(contract).encode_call(function, *args),
            value,
            count_fills,
        )


def _to_json(value):
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    if isinstance(value, bytes):
        return to_hex(value)
    return value if isinstance(value, bool) else str(value)
