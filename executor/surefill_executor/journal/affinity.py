"""Keeps calls that depend on each other on one key, since an `approve` holds only for its own sender."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import Connection, select

from surefill_executor.journal import tables
from surefill_infra.db import is_in_values

AFFINITY_S = 15
"""How long other keys leave a queued call to its preferred key, which may be unable to sign."""

_settlements = tables.settlements.c
_transactions = tables.transactions.c
_dependencies = tables.dependencies.c


def find_preferred_keys(
    connection: Connection, seqs: Collection[int], keys: Collection[str], now: float
) -> dict[int, str]:
    """Return the key among `keys` that should sign each of `seqs`, where one is preferred.

    That is the key that signed a parent of the call, or another parent of its child. Parents of one child
    that are all unsigned go to the lowest key.
    """
    recent = is_in_values(_settlements.seq, seqs), _settlements.updated_at > now - AFFINITY_S
    related: defaultdict[int, list[str]] = defaultdict(list)
    for seq, parents in connection.execute(select(_settlements.seq, _settlements.depends_on).where(*recent)):
        related[seq] += parents
    of_children = select(_dependencies.parent, _settlements.depends_on).where(
        is_in_values(_dependencies.parent, related), _settlements.seq == _dependencies.child
    )
    preferred = {}
    for seq, parents in connection.execute(of_children):
        if len(parents) > 1:
            related[seq] += parents
            preferred[seq] = min(keys)
    signed = select(_settlements.id, _transactions.sender).where(
        is_in_values(_settlements.id, {id for ids in related.values() for id in ids}),
        _transactions.id == _settlements.transaction_id,
        is_in_values(_transactions.sender, keys),
    )
    signers = dict(connection.execute(signed).all())
    return preferred | {seq: signers[id] for seq, ids in related.items() for id in ids if id in signers}
