"""Each key's accounted history, and the decoding of transactions that the journal lacks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from surefill_contracts import batcher
from surefill_executor.domain.call import Policy
from surefill_executor.domain.evidence import NonceUse

MAX_UNBOUNDED_SEARCH_BLOCKS = 10_000
"""For a key whose history has no known start. Beyond this, an operator must set the start block."""
MAX_NONCE_GAP = 64
"""A reorg leaves few nonces unused. A wider gap indicates a lagging node, and is not filled."""
NEW_JOURNAL_PERIOD_S = 86_400
"""During this period a journal may be the replacement of a lost one, whose keys are still being added."""


class KeyHistory(NamedTuple):
    address: str
    nonce: int
    """Every lower nonce is accounted for."""
    from_block: int
    """No settlement that the journal lacks is in an earlier block. Zero if that is not known."""
    may_skip: bool
    """Nonces that were used before `from_block` need not be found."""
    unread: bool
    """It may have sent settlements that the journal lacks, so no key signs and nothing is rejected."""


class FoundCall(NamedTuple):
    to: str
    """Empty in a batch for the first Batcher, which calls only its venue."""
    data: bytes
    value: int
    gas: int
    tag: bytes | None
    replay_key: bytes | None


class CallDescription(NamedTuple):
    """The summary and policy that the adapters derive for a `FoundCall`."""

    summary: Mapping[str, Any]
    policy: Policy
    references: Sequence[str] = ()


CallDescriber: TypeAlias = Callable[[FoundCall], CallDescription]


def decode_calls(use: NonceUse) -> tuple[int | None, list[FoundCall]]:
    """Return the Batcher's version (None for a direct call) and the calls in `use`."""
    data, tag = use.extract_tag()
    id_hashes = tag.id_hashes if tag else ()
    if not use.to or not (data or id_hashes):
        return None, []
    try:
        version, items = batcher.decode_settle(data)
    except ValueError:
        return None, [FoundCall(use.to, data, use.value, use.gas, next(iter(id_hashes), None), None)]
    padded = [*id_hashes, *[None] * len(items)]
    return version.value, [
        FoundCall(item.to, item.call, item.value, item.gas, id_hash, item.key)
        for item, id_hash in zip(items, padded, strict=False)
    ]


def is_accounted(key: KeyHistory, target_nonces: range, found_nonces: Collection[int]) -> bool:
    """Return whether the key may skip `target_nonces`, once the blocks since `key.from_block` are scanned."""
    lowest = min(found_nonces, default=target_nonces.stop) if key.may_skip else target_nonces.start
    return all(nonce in found_nonces for nonce in range(lowest, target_nonces.stop))
