"""On-chain preconditions that a contract or a key must meet before calls can settle."""

from collections.abc import Sequence
from typing import NamedTuple

from surefill_contracts import batcher
from surefill_contracts.batcher import Version
from surefill_executor.domain.routes import BatchedRoute
from surefill_infra.errors import SetupError
from surefill_infra.evm import replies
from surefill_infra.evm.rpc import Nodes, RpcError
from surefill_infra.evm.values import to_hex


class Requirement(NamedTuple):
    contract: str
    read: bytes
    """Calldata that returns one word. If it is empty, the word is 1 where the contract has code."""
    expected: int
    problem: str
    """The error message for any other value. It begins with the name of the setting to fix."""
    permits: str | None = None
    """For a permission that can be revoked: the contract or Batcher that cannot be called without it."""


async def find_unmet(
    nodes: Nodes, requirements: Sequence[Requirement], block: str = "latest"
) -> list[Requirement]:
    """Return the `requirements` that fail at `block`. Raise `Unavailable` unless all could be checked."""
    words = await _fetch_words(nodes, [(each.contract, each.read) for each in requirements], block)
    return [each for each, word in zip(requirements, words, strict=True) if word != each.expected]


async def check_requirements(nodes: Nodes, requirements: Sequence[Requirement]) -> None:
    """Raise `SetupError` for the first of `requirements` that is not met."""
    for requirement in await find_unmet(nodes, requirements):
        raise SetupError(requirement.problem)


async def fetch_batched_route(nodes: Nodes, address: str | None) -> BatchedRoute | None:
    """Return the route for the Batcher at `address`, with the version that it reports."""
    if address is None:
        return None
    version, venue = await _fetch_words(
        nodes, [(address, batcher.encode_version()), (address, batcher.encode_venue())], "latest"
    )
    if version == Version.SECOND.value:
        return BatchedRoute(address, Version.SECOND)
    if venue is None:
        raise SetupError("BATCHER_ADDRESS: is no Batcher on this chain")
    return BatchedRoute(address, Version.FIRST)


def require_code(contract: str, problem: str) -> Requirement:
    return Requirement(contract, b"", 1, problem)


def require_batcher_sender(route: BatchedRoute, sender: str) -> Requirement:
    problem = f"PRIVATE_KEY: {sender} may not call the Batcher; its owner must call setSender"
    return Requirement(route.address, batcher.encode_senders(sender), 1, problem, permits=route.address)


async def _fetch_words(nodes: Nodes, reads: Sequence[tuple[str, bytes]], block: str) -> list[int | None]:
    """Return the word that each read returns, or None if it reverted or the contract has no code."""
    calls = [
        ("eth_call", ({"to": to, "data": to_hex(data)}, block)) if data else ("eth_getCode", (to, block))
        for to, data in reads
    ]
    responses = await nodes.rpc_batch(calls) if calls else []
    return [
        _parse_word(response, is_code=not data) for (_, data), response in zip(reads, responses, strict=True)
    ]


def _parse_word(response: object, *, is_code: bool) -> int | None:
    if response == "0x" or (isinstance(response, RpcError) and response.reverted):
        return None
    return int(bool(replies.parse_data(response))) if is_code else replies.parse_quantity(response)
