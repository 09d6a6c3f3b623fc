"""Checks the position header, by which a caller detects a restored or replaced journal."""

from surefill_executor.interface.wire import POSITION_HEADER, Position
from surefill_executor.journal import queries
from surefill_executor.journal.store import Journal
from surefill_infra.http import HttpError, HttpRequest


async def check_position(request: HttpRequest, journal: Journal) -> None:
    if not (text := request.request.headers.get(POSITION_HEADER)):
        return
    try:
        position = Position.parse(text)
    except ValueError:
        raise HttpError(400, "must be a position from an earlier reply", field=POSITION_HEADER) from None
    change = journal.feed.find_recent_change(position.seq)
    if change and Position.from_time(journal.identity, change.seq, change.at) == position:
        return
    if not await journal.read(queries.contains_position, position):
        raise HttpError(412, "this is another journal, or an old back-up of that one", field=POSITION_HEADER)
