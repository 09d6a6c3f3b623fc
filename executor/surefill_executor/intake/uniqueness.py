"""Finds, before they are stored, calls with no id that preflight would reject with `needs_id`."""

from collections import Counter
from collections.abc import Sequence

from surefill_contracts import lens
from surefill_executor.domain.ids import NewSettlement
from surefill_executor.domain.limits import LimitKey
from surefill_executor.journal import queries
from surefill_executor.journal.store import Journal
from surefill_infra.errors import Unavailable
from surefill_infra.evm.rpc import Nodes


async def find_calls_needing_id(
    settlements: Sequence[NewSettlement], journal: Journal, nodes: Nodes
) -> list[int]:
    """Return the indexes of calls that fit their limits twice in any case. Preflight checks the others."""
    candidates = {index: new.call for index, new in enumerate(settlements) if new.policy.must_be_unique}
    if not candidates:
        return []
    # The journal is read first, so that a settlement that mines meanwhile is visible on chain.
    references = {reference for call in candidates.values() for reference in call.references}
    open_references = await journal.read(queries.find_open_references, references)
    limit_keys = list({limit[:2] for call in candidates.values() for limit in call.limits})
    try:
        words = await lens.fetch_words(nodes, limit_keys)
    except Unavailable:
        return []
    used_amounts: Counter[LimitKey] = Counter(
        {key: word or 0 for key, word in zip(limit_keys, words, strict=True)}
    )
    for new in {new.id: new for new in settlements}.values():
        used_amounts.update({limit[:2]: limit.amount for limit in new.call.limits})
    return [
        index
        for index, call in candidates.items()
        if open_references.isdisjoint(call.references)
        and all(used_amounts[limit[:2]] + limit.amount <= limit.capacity for limit in call.limits)
    ]
