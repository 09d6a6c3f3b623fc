"""`surefill resolve`: query the journal, or only the chain for a hash that no journal has."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import TypeAdapter, ValidationError

from surefill import terminal
from surefill.operations.chain_transaction import ChainTransaction
from surefill.operations.conclusions import Conclusion
from surefill.operations.connections import Connections, Source
from surefill.operations.hash_list import HashList, read_hashes
from surefill.operations.replies import (
    fetch_reservations,
    fetch_settlements,
    require_reply,
    require_reply_or_none,
)
from surefill.operations.report import CommandError
from surefill.operations.resolve_output import ResolveReport
from surefill_executor.interface import wire
from surefill_executor.interface.client import ExecutorClient
from surefill_executor.interface.wire import Reason
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm.hash_input import describe_malformed_hash, parse_pasted_hash

if TYPE_CHECKING:
    from surefill.operations.offline_resolve import OfflineResolver
    from surefill.operations.transaction_lookup import TransactionLookup

T = TypeVar("T")

LOOKUP_BATCH_SIZE = 100


def parse_id(text: str) -> str:
    try:
        return TypeAdapter[str](wire.Id).validate_python(text)
    except ValidationError:
        raise SetupError("an id is 1 to 256 characters on one line") from None


async def resolve_subjects(
    connections: Connections, subjects: Sequence[str], file: Path | None
) -> ResolveReport:
    if not subjects and not file:
        raise SetupError("give a hash, a settlement id, an order id, or --file")
    subjects, hash_list = list(map(parse_id, subjects)), read_hashes(file) if file else HashList()
    hashes = list(hash_list.hashes)
    try:
        journal = await connections.open_journal()
    except (Unavailable, SetupError) as outage:
        if not connections.settings.rpc_url or not all(map(parse_pasted_hash, subjects)):
            raise
        terminal.print_note(f"Reading the chain alone: {outage}.")
        journal = None
    resolver = _Resolver(connections, journal)
    conclusions = [await resolver.resolve_subject(subject) for subject in subjects]
    with terminal.show_progress("Resolving") as report_progress:
        for start in range(0, len(hashes), LOOKUP_BATCH_SIZE):
            report_progress(f"{start:,} of {len(hashes):,}")
            conclusions += await asyncio.gather(
                *map(resolver.resolve_listed_hash, hashes[start : start + LOOKUP_BATCH_SIZE])
            )
    conclusions += (
        Conclusion(
            subject=location, outcome="unreadable", verdict=error, next="Correct that row, and ask again."
        )
        for location, error in hash_list.unreadable.items()
    )
    return ResolveReport(answers=conclusions)


def _redact_url(subject: str) -> str:
    """Hide a URL, which may hold a password or an API key."""
    return "a link" if "://" in subject else subject


def _cache_task(factory: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    return cache(lambda: asyncio.ensure_future(factory()))


class _Resolver:
    def __init__(self, connections: Connections, journal: ExecutorClient | None) -> None:
        self._connections, self._journal = connections, journal
        self._source: Source = connections.sources.get("executor", "service")
        self._has_nodes = bool(connections.settings.rpc_url)
        self._open_books = _cache_task(connections.open_books)
        self._get_lookup = _cache_task(self._create_lookup)
        self._get_offline_resolver = _cache_task(self._create_offline_resolver)

    async def resolve_subject(self, subject: str) -> Conclusion:
        # An id may look like a hash, as the matcher's order ids do.
        tx_hash = parse_pasted_hash(subject)
        conclusion = (
            (tx_hash and await self._resolve_by_hash(tx_hash, thorough=True))
            or await self._resolve_by_id(subject)
            or await self._resolve_by_order(subject)
            or (tx_hash and tx_hash != subject and await self._resolve_by_order(tx_hash))
        )
        if conclusion:
            return conclusion
        if tx_hash:
            return await self._resolve_from_chain(tx_hash)
        if defect := describe_malformed_hash(subject):
            verdict, advice = f"it is {defect}", "Copy the whole hash, and ask again."
            return Conclusion(
                subject=_redact_url(subject), outcome="unreadable", verdict=verdict, next=advice
            )
        return Conclusion(
            subject=_redact_url(subject),
            outcome="unknown",
            verdict="no settlement or order has this id",
            next="Do not take it as failed. Its request may be on its way, or a restored journal may have"
            " lost it: resolve it by hash, or run `surefill audit`.",
        )

    async def resolve_listed_hash(self, tx_hash: str) -> Conclusion:
        """Resolve one hash of `--file`. Report an outage as its conclusion, so that the rest continue."""
        try:
            conclusion = await self._resolve_by_hash(tx_hash, thorough=False)
            return conclusion or await self._resolve_from_chain(tx_hash)
        except Unavailable as outage:
            return Conclusion(subject=tx_hash, outcome="unknown", verdict=str(outage), next="Ask again.")

    async def _resolve_by_hash(self, tx_hash: str, *, thorough: bool) -> Conclusion | None:
        if not self._journal or not (settlements := await fetch_settlements(self._journal, tx_hash=tx_hash)):
            return None
        if all(s.replaced_by == tx_hash and s.reason is Reason.NONCE_TAKEN for s in settlements):
            conclusion = Conclusion.from_settlements(tx_hash, settlements, self._source)
            conclusion.verdict = (
                "this transaction is not ours; it took the nonce of ours, which can never mine"
            )
            conclusion.next += " Find out who else holds the key."
            if self._has_nodes:
                conclusion.transaction = await self._fetch_transaction(tx_hash)
            return conclusion
        # Skipped for `--file`: a running executor tracks every hash, and each request sweeps a whole key.
        if thorough or self._source == "store":
            return await self._request_resolution(tx_hash, settlements, wire.ResolveRequest(tx_hash=tx_hash))
        return Conclusion.from_settlements(tx_hash, settlements, self._source)

    async def _resolve_by_id(self, id: str) -> Conclusion | None:
        if self._journal and (record := require_reply_or_none(await self._journal.get(id))):
            return await self._request_resolution(id, [record], wire.ResolveRequest(id=id))
        return None

    async def _resolve_by_order(self, id: str) -> Conclusion | None:
        if not self._journal:
            return None
        settlements = {s.id: s for s in await fetch_settlements(self._journal, order_id=id)}
        order, orphan_hash, is_reserved = None, None, False
        # The journal names only a match's first maker, and has lost the ids of the matcher's orphans.
        with contextlib.suppress(Unavailable, CommandError, SetupError):
            books = await self._open_books()
            if books and (order := require_reply_or_none(await books.fetch_order(id), "matcher")):
                # A recovered trade lacks the ids that its caller gave, and is indexed by account and nonce.
                reference = f"{order.subaccount_id}-{order.nonce}"
                candidates = await fetch_settlements(self._journal, order_id=reference)
                settlements |= {s.id: s for s in candidates if s.recovered}
            for reservation in await fetch_reservations(books):
                if id in (
                    reservation.settlement_id,
                    reservation.taker_order_id,
                    *reservation.maker_order_ids,
                ):
                    if record := require_reply_or_none(await self._journal.get(reservation.settlement_id)):
                        settlements[record.id] = record
                    else:
                        is_reserved, orphan_hash = True, reservation.tx_hash or orphan_hash
        if len(settlements) == 1:
            [settlement] = settlements.values()
            conclusion = await self._request_resolution(
                id, [settlement], wire.ResolveRequest(id=settlement.id)
            )
        elif settlements:
            conclusion = Conclusion.from_settlements(id, list(settlements.values()), self._source)
        elif orphan_hash and self._has_nodes:
            conclusion = Conclusion.from_transaction(id, await self._fetch_transaction(orphan_hash))
        elif is_reserved:
            verdict = "the matcher has reserved it, and the journal does not have it"
            conclusion = Conclusion(
                subject=id, outcome="open", verdict=verdict, next="See `surefill pending`."
            )
        elif order:
            conclusion = Conclusion(
                subject=id,
                outcome="settled" if order.filled_amount else "not_settled",
                source=self._connections.sources["matcher"],
                verdict="the matcher has the order, with nothing in flight",
                next="Nothing to do.",
            )
        else:
            return None
        conclusion.order = order
        return conclusion

    async def _request_resolution(
        self, subject: str, stored: Sequence[wire.Settlement], request: wire.ResolveRequest
    ) -> Conclusion:
        """Check `stored` against the chain. This is a write, so on a read-only store it is only predicted."""
        assert self._journal
        recorded, resolution = Conclusion.from_settlements(subject, stored, self._source), None
        if self._source == "service":
            resolution = require_reply(await self._journal.resolve(request))
        elif self._has_nodes and not all(s.final or not s.tx_hash for s in stored):
            resolution = await (await self._get_offline_resolver()).predict_resolution([s.id for s in stored])
        if resolution is None:
            return recorded
        conclusion = Conclusion.from_settlements(subject, resolution.settlements, self._source)
        conclusion.verdict = resolution.verdict + (f"; {recorded.verdict}" if self._source == "store" else "")
        conclusion.action, conclusion.evidence = resolution.action, resolution.evidence
        return conclusion

    async def _resolve_from_chain(self, tx_hash: str) -> Conclusion:
        if self._has_nodes:
            return Conclusion.from_transaction(tx_hash, await self._fetch_transaction(tx_hash))
        verdict, advice = "the journal does not know this hash", "Set RPC_URL to ask the chain."
        return Conclusion(subject=tx_hash, outcome="unknown", verdict=verdict, next=advice)

    async def _fetch_transaction(self, tx_hash: str) -> ChainTransaction:
        return await (await self._get_lookup()).fetch_transaction(tx_hash)

    async def _create_lookup(self) -> "TransactionLookup":
        from surefill.operations.transaction_lookup import TransactionLookup  # Slow to import.

        return await TransactionLookup.create(self._connections)

    async def _create_offline_resolver(self) -> "OfflineResolver":
        from surefill.operations.offline_resolve import OfflineResolver  # Slow to import.

        return await OfflineResolver.create(self._connections)
