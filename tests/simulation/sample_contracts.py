"""Models of the test contracts, with their real ABIs. None has a replay guard."""

from collections import namedtuple
from pathlib import Path

from surefill_contracts.abi import compute_selector, format_signature
from surefill_contracts.compiled import load_artifact
from surefill_infra.evm import words
from surefill_infra.evm.values import keccak, to_hex
from tests.simulation.venue import CallResult, Revert, build_log

ADDRESSES = {
    name: to_hex(bytes([byte]) * 20)
    for byte, name in enumerate(("counter", "payouts", "exchange", "sensitive", "pool"), 0xB1)
}
"""As in the two `contracts-*.toml`."""
SWITCHES = PAUSED, TOKEN_RETURNS_FALSE = "the counter is paused", "the token returns false"
"""State keys that make a contract fail."""
POOL_SPENT = "the pool's net spending"
POOL_FUNDS = 10
MIN_GAS_LEFT = 300_000

Context = namedtuple("Context", "gas base_fee_wei gas_price_wei")
"""What a contract can read of its transaction, besides the calldata and the value."""

_ARTIFACTS = Path(__file__).parents[1] / "support" / "artifacts"
_COMPILED = {name: load_artifact(name.title(), _ARTIFACTS) for name in ADDRESSES}
_FUNCTIONS = {
    (ADDRESSES[name], compute_selector(format_signature(entry))): entry["name"]
    for name, compiled in _COMPILED.items()
    for entry in compiled.abi
    if entry["type"] == "function"
}
SELECTORS = tuple(_FUNCTIONS)
"""Pairs of a contract address and a selector."""


def draw_call(rng, number):
    """Return a call that is unique to `number`, as (contract, function, arguments, value)."""
    address = to_hex(number.to_bytes(20))

    def build_order(is_buy):
        return (address, (address, 7), is_buy, -25, 10, number.to_bytes(32)), bytes([1]) * 65

    return rng.choice(
        (
            ("counter", "increment", [number], 0),
            ("payouts", "pay", [address, 5, f"payout {number}"], 0),
            ("payouts", "pay", [address, 5, ""], 0),
            (
                "exchange",
                "matchOrders",
                [build_order(True), [build_order(False), build_order(False)], [1, 1]],
                0,
            ),
            ("exchange", "deposit", [number.to_bytes(32)], 1000 + number),
            ("sensitive", rng.choice(("requireGas", "skipWithoutGas", "vote")), [number], 0),
            ("sensitive", "divideByFees", [number, 10**18], 0),
            *[("pool", "spend", [number, POOL_FUNDS], 0)] * 3,
            ("pool", "deposit", [number, POOL_FUNDS], 0),
        )
    )


def encode_call(contract, function, arguments):
    return _COMPILED[contract].encode_call(function, *arguments)


def execute_call(state, to, data, value, context):
    first_word, changes = data[4:36], {("calls", to, data, value): 1}
    match _FUNCTIONS[to, data[:4]]:
        case "increment":
            if state.get(PAUSED):
                raise Revert("Paused")
            return CallResult(
                50_000,
                changes,
                [_build_event(to, "Incremented(uint256,uint256)", first_word, words.encode_uint(1))],
            )
        case "pay":
            if state.get(TOKEN_RETURNS_FALSE):
                return CallResult(30_000, {}, [], words.encode_uint(0))
            fields = data[36:68] + words.encode_uint(64) + data[100:]
            return CallResult(
                60_000,
                changes,
                [_build_event(to, "Paid(address,uint256,string)", first_word, fields)],
                words.encode_uint(1),
            )
        case "requireGas" if context.gas < MIN_GAS_LEFT:
            raise Revert("TooLittleGas")
        case "skipWithoutGas" if context.gas < MIN_GAS_LEFT:
            return CallResult(5_000, {}, [_build_event(to, "Skipped(uint256)", first_word, b"")])
        case "divideByFees" if not context.gas_price_wei or context.base_fee_wei == 0:
            raise Revert("DivisionByZero")
        case "vote" if len(data) != 36:
            raise Revert("WrongCalldata")
        case "requireGas" | "skipWithoutGas" | "divideByFees" | "vote":
            return CallResult(50_000, changes, [_build_event(to, "Ran(uint256)", first_word, b"")])
        case "spend":
            amount = int.from_bytes(data[36:68])
            if state.get(POOL_SPENT, 0) + amount > POOL_FUNDS:
                raise Revert("InsufficientFunds")
            spent = _build_event(to, "Spent(uint256,uint256)", first_word, data[36:68])
            return CallResult(50_000, changes | {POOL_SPENT: amount}, [spent])
        case "deposit" if to == ADDRESSES["pool"]:
            return CallResult(50_000, changes | {POOL_SPENT: -int.from_bytes(data[36:68])}, [])
        case "deposit":
            return CallResult(
                45_000,
                changes,
                [_build_event(to, "Deposited(bytes32,uint256)", first_word, words.encode_uint(value))],
            )
        case "matchOrders":
            return CallResult(180_000, changes, [])
    raise AssertionError("the function is not in the contracts file")


def _build_event(address, event, indexed, data):
    return build_log(address, [to_hex(keccak(event.encode())), to_hex(indexed)], data)
