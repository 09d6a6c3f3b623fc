"""Settlement identifiers. Stores and deployed Batchers hold these bytes, so they must never change."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from surefill_executor.domain import tags
from surefill_executor.domain.call import Call, Policy
from surefill_executor.domain.errors import InvalidRequestError
from surefill_infra.evm.values import keccak

DERIVED_PREFIX = "derived-"
"""The prefix of every id that the executor generates. A caller's id may not have it."""
RECOVERED_PREFIX = DERIVED_PREFIX + "from-chain-"
"""The prefix of a settlement that was found on chain, until its caller posts it again."""
FINGERPRINT_BYTES = 16


class NewSettlement(NamedTuple):
    """A request that is ready to be stored."""

    id: str
    derived: bool
    fingerprint: bytes
    """`compute_fingerprint()`, followed by any request digest. See `is_same_request`."""
    replay_key: bytes
    """The Batcher's key: a hash of the call's digest and the id, without a try number."""
    depends_on: tuple[str, ...]
    call: Call
    policy: Policy


def build_new_settlement(
    call: Call, id: str | None, depends_on: Iterable[str] = (), *, calls_never_repeat: bool = False
) -> NewSettlement:
    """Derive the id and policy of `call`. With `calls_never_repeat`, equal calls are one settlement."""
    derived = not id
    if not id:
        if call.identity is None:
            raise InvalidRequestError("is required, since two equal calls may both be meant", field="id")
        id = DERIVED_PREFIX + call.identity[:16].hex()
    parents = tuple(dict.fromkeys(depends_on))
    may_repeat = bool(call.limits) and all(2 * limit.amount <= limit.capacity for limit in call.limits)
    policy = Policy(
        call.proof,
        call.batched,
        call.returns_bool,
        call.keeps_logs,
        call.gas_budget_wei,
        call.max_gas,
        call.min_gas,
        must_be_unique=derived and may_repeat and not calls_never_repeat,
    )
    replay_key = keccak(call.digest + id.encode())
    return NewSettlement(
        id, derived, compute_fingerprint(call.data, call.terms, parents), replay_key, parents, call, policy
    )


def compute_fingerprint(data: bytes, terms: Iterable[str], parents: Iterable[str]) -> bytes:
    return hashlib.sha256(data + "\n".join((*terms, *sorted(set(parents)))).encode()).digest()[
        :FINGERPRINT_BYTES
    ]


def is_same_request(first: bytes, second: bytes) -> bool:
    """Compare two values of `NewSettlement.fingerprint`.

    They match if the calls are equal. They also match if the request digests are equal, since a change of the
    ABI or the address makes another call from the same request.
    """
    size = FINGERPRINT_BYTES
    return first[:size] == second[:size] or (len(first) > size and first[size:] == second[size:])


def build_repeat(id: str, fingerprint: bytes | None, summary: bytes) -> NewSettlement:
    """Return a placeholder for a stored settlement whose call no adapter can build. It must not be stored."""
    call = Call(to="", data=b"", digest=b"", terms=(), summary=summary)
    return build_new_settlement(call, id)._replace(fingerprint=fingerprint or b"")


def build_recovered_id(tag: bytes) -> str:
    return RECOVERED_PREFIX + tag[: tags.TAG_BYTES].hex()


def get_recovered_ids(id: str, replay_key: bytes | None = None) -> list[str]:
    """Return the ids that `id` may have been recovered under. Batches of 0.1.0 have only replay keys."""
    return [build_recovered_id(tag) for tag in (tags.hash_id(id), replay_key) if tag]
