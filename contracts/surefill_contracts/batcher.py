"""The Batcher's calls, what they cost, and the result that it gives for each item."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from functools import lru_cache
from typing import Any

from surefill_contracts.abi import compute_selector
from surefill_infra.evm import words
from surefill_infra.evm.values import from_hex, keccak, parse_hash, to_hex


class Version(IntEnum):
    FIRST = 1
    """Released in 0.1.0. It calls only `verifyAndMatch` on one venue, and ignores `to` and `value`."""
    SECOND = 2


@dataclass(slots=True)
class Item:
    key: bytes
    gas: int
    call: bytes
    to: str = ""
    """Empty in an item that was decoded from a call of the first version."""
    value: int = 0
    """The transaction, or the simulation, must carry the sum of its items' values."""


class Status(Enum):
    """Numbered as in the contract."""

    STARVED = 0
    SETTLED = 1
    REVERTED = 2
    ALREADY_SETTLED = 3
    KEY_TAKEN = 4
    """The key has settled with another call."""


@dataclass(slots=True)
class Result:
    status: Status
    gas_used: int = 0
    """What the item's call used. Only a simulation reports it."""
    data: bytes = b""
    """Up to 512 bytes of a revert or, from the second version's `simulate`, of what a success returned."""
    block_number: int = 0
    """Where the key had settled before."""
    logs: tuple[dict[str, Any], ...] = field(default=(), compare=False)
    """The logs of the item's call, as the receipt has them."""


_ITEM_TYPE = {
    Version.FIRST: "(bytes32,uint256,bytes)",
    Version.SECOND: "(bytes32,uint256,bytes,address,uint256)",
}
_HEAD_WORDS = {Version.FIRST: 3, Version.SECOND: 5}
SETTLE_SELECTORS = {version: compute_selector(f"settle({item}[])") for version, item in _ITEM_TYPE.items()}
SIMULATE_SELECTORS = {
    version: compute_selector(f"simulate({item}[])") for version, item in _ITEM_TYPE.items()
}
SETTLE, SIMULATE = SETTLE_SELECTORS[Version.FIRST], SIMULATE_SELECTORS[Version.FIRST]
BASE_GAS = 40_000

SETTLED_TOPIC = to_hex(keccak(b"Settled(bytes32)"))
_STATUS_BY_TOPIC = {
    SETTLED_TOPIC: Status.SETTLED,
    to_hex(keccak(b"Reverted(bytes32,bytes)")): Status.REVERTED,
    to_hex(keccak(b"Starved(bytes32)")): Status.STARVED,
    to_hex(keccak(b"AlreadySettled(bytes32,uint256)")): Status.ALREADY_SETTLED,
    to_hex(keccak(b"KeyTaken(bytes32,uint256)")): Status.KEY_TAKEN,
}


def encode_settle(items: Sequence[Item], version: Version = Version.FIRST) -> bytes:
    return SETTLE_SELECTORS[version] + _encode_items(items, version)


def encode_simulate(items: Sequence[Item], version: Version = Version.FIRST) -> bytes:
    return SIMULATE_SELECTORS[version] + _encode_items(items, version)


def compute_item_size(call: bytes, version: Version = Version.FIRST) -> int:
    """The bytes that an item adds to the calldata. The calldata of an empty batch has 68."""
    return (_HEAD_WORDS[version] + 2) * 32 + len(call) + -len(call) % 32


def get_base_gas(version: Version) -> int:
    """What a transaction needs besides its items: the intrinsic cost, the checks and the refund of value."""
    return 40_000 if version is Version.FIRST else 50_000


def compute_item_gas(call: bytes, gas: int, value: int, version: Version) -> int:
    """`get_base_gas` plus this for each item is enough for the transaction, whatever the items do."""
    # The cache's keys hold the calldata, so only small calls are cached.
    compute = _compute_calldata_gas if len(call) <= 4096 else _compute_calldata_gas.__wrapped__
    fixed_gas, floor_gas = compute(call, version)
    return max(fixed_gas + gas + gas // 63 + (9_000 if value else 0), floor_gas)


@lru_cache(maxsize=2048)  # Each item is sized several times on its way into a transaction.
def _compute_calldata_gas(call: bytes, version: Version) -> tuple[int, int]:
    """Return an item's gas apart from its call, and the floor that EIP-7623 puts under its calldata."""
    size = compute_item_size(call, version)
    tokens = 4 * size - 3 * call.count(0)
    memory = 12 * (size // 32) + (size // 32) ** 2 // 512
    # The key's slot, read and written, the allow-list, the first access to the contract, and the event.
    overhead = 32_000 if version is Version.FIRST else 34_000
    return 4 * tokens + memory + overhead, 10 * tokens


def decode_settle(calldata: bytes) -> tuple[Version, list[Item]]:
    """Ignores bytes after the items. Raises `ValueError` if this is not a call of `settle`."""
    return _decode_items(calldata, SETTLE_SELECTORS)


def decode_simulate(calldata: bytes) -> tuple[Version, list[Item]]:
    return _decode_items(calldata, SIMULATE_SELECTORS)


def decode_simulation(returned: bytes) -> list[Result]:
    """Raises `ValueError` if this is not what `simulate` returns."""
    return [
        Result(
            Status(_decode_word(returned, at)),
            _decode_word(returned, at + 32),
            _decode_bytes(returned, at, 3),
            _decode_word(returned, at + 64),
        )
        for at in _decode_offsets(returned)
    ]


def parse_results(logs: list[dict[str, Any]], batcher: str) -> dict[bytes, Result]:
    """The results in a receipt's logs, by key. Unreadable logs are left out.

    The Batcher emits an item's result after the item's own logs, and cannot be entered again meanwhile.
    """
    results: dict[bytes, Result] = {}
    own_logs: list[dict[str, Any]] = []
    for log in logs:
        try:
            if log.get("removed"):
                continue
            is_ours = log["address"].lower() == batcher
            status = _STATUS_BY_TOPIC.get(log["topics"][0].lower()) if is_ours else None
            if status is None:
                own_logs.append(log)
                continue
            item_logs, own_logs = tuple(own_logs), []
            _, topic = log["topics"]
            key, result = from_hex(parse_hash(topic)), _parse_result(status, log["data"], item_logs)
        except (AttributeError, LookupError, TypeError, ValueError):
            continue
        # A key that comes twice is refused the second time, which must not hide its success.
        if key not in results or status is Status.SETTLED:
            results[key] = result
    return results


def encode_version() -> bytes:
    """Calldata that returns 2 from the second version. On the first it reverts, and `venue` answers."""
    return compute_selector("version()")


def encode_venue() -> bytes:
    """Calldata that returns the only contract that the first version calls."""
    return compute_selector("venue()")


def encode_senders(address: str) -> bytes:
    return compute_selector("senders(address)") + words.encode_address(address)


def encode_allowed(to: str, function: bytes) -> bytes:
    """Calldata that asks the second version whether it may call this selector on this contract."""
    return (
        compute_selector("allowed(address,bytes4)") + words.encode_address(to) + function[:4].ljust(32, b"\0")
    )


def encode_set_allowed(to: str, function: bytes, is_allowed: bool) -> bytes:
    arguments = encode_allowed(to, function)[4:] + words.encode_uint(is_allowed)
    return compute_selector("setAllowed(address,bytes4,bool)") + arguments


def encode_settled_at(key: bytes) -> bytes:
    """Calldata that returns the block in which this key settled, or zero."""
    return compute_selector("settledAt(bytes32)") + key


def encode_settled_call(key: bytes) -> bytes:
    """Calldata that returns, from the second version, the `compute_call_hash` with which this key settled."""
    return compute_selector("settledCall(bytes32)") + key


def compute_call_hash(to: str, value: int, call: bytes) -> int:
    return int.from_bytes(keccak(words.encode_address(to) + words.encode_uint(value) + call)) >> 64 << 64


def _parse_result(status: Status, data: str, logs: tuple[dict[str, Any], ...]) -> Result:
    if status is Status.REVERTED:
        return Result(status, data=_decode_bytes(from_hex(data), 0, 0))
    if status in (Status.ALREADY_SETTLED, Status.KEY_TAKEN):
        return Result(status, block_number=_decode_word(from_hex(data), 0))
    return Result(status, logs=logs)


def _encode_items(items: Sequence[Item], version: Version) -> bytes:
    offset = words.encode_uint(32 * _HEAD_WORDS[version])

    def member(item: Item) -> bytes:
        target = (
            b"" if version is Version.FIRST else words.encode_address(item.to) + words.encode_uint(item.value)
        )
        return b"".join(
            (item.key, words.encode_uint(item.gas), offset, target, words.encode_bytes(item.call))
        )

    return words.encode_uint(32) + words.encode_array(list(map(member, items)))


def _decode_items(calldata: bytes, selectors: dict[Version, bytes]) -> tuple[Version, list[Item]]:
    version = next((version for version in Version if selectors[version] == calldata[:4]), None)
    if version is None:
        raise ValueError("is not a call of the Batcher")
    data = calldata[4:]

    def item(at: int) -> Item:
        first = Item(data[at : at + 32], _decode_word(data, at + 32), _decode_bytes(data, at, 2))
        if version is Version.FIRST:
            return first
        return replace(first, to=to_hex(data[at + 108 : at + 128]), value=_decode_word(data, at + 128))

    return version, list(map(item, _decode_offsets(data)))


def _decode_word(data: bytes, at: int) -> int:
    if at + 32 > len(data):
        raise ValueError("is cut short")
    return int.from_bytes(data[at : at + 32])


def _decode_bytes(data: bytes, start: int, position: int) -> bytes:
    """The `bytes` field at this position of the tuple at `start`."""
    at = start + _decode_word(data, start + 32 * position) + 32
    end = at + _decode_word(data, at - 32)
    if end > len(data):
        raise ValueError("is cut short")
    return data[at:end]


def _decode_offsets(data: bytes) -> Iterator[int]:
    """Where each tuple starts, in data that is one array of dynamic tuples."""
    first = _decode_word(data, 0) + 32
    return (first + _decode_word(data, first + 32 * index) for index in range(_decode_word(data, first - 32)))
