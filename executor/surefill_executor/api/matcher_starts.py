"""The route by which the matcher detects that its own store is rolled back."""

from sqlalchemy import Connection

from surefill_executor.interface import wire
from surefill_executor.journal import matcher_starts, rows
from surefill_executor.journal.store import Journal
from surefill_infra.http import Access, HttpRequest, HttpRoute


class MatcherStartsApi:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def build_routes(self) -> list[HttpRoute]:
        return [
            HttpRoute(
                method="POST",
                path="/v1/matcher-starts",
                handler=self.record_matcher_start,
                access=Access.API,
                body=wire.NewMatcherStart,
                response_model=wire.MatcherStarts,
            )
        ]

    async def record_matcher_start(self, request: HttpRequest) -> wire.MatcherStarts:
        """Record a start of the matcher, once for each id, and list the newest starts."""
        id = request.parse_body(wire.NewMatcherStart).id
        reply = await self._journal.read(_read_starts)
        if any(start.id == id for start in reply.starts):
            return reply
        await self._journal.write(matcher_starts.record_start, id)
        return await self._journal.read(_read_starts)


def _read_starts(connection: Connection) -> wire.MatcherStarts:
    starts = [wire.MatcherStart(**row._asdict()) for row in matcher_starts.list_newest(connection)]
    return wire.MatcherStarts(starts=starts, is_complete=not rows.read_header(connection).history_unread)
