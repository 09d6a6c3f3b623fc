"""Unwrap and paginate the replies of the services' clients."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol, TypeVar

from surefill.operations.report import CommandError
from surefill_executor.interface import wire
from surefill_executor.interface.client import ExecutorClient, Refused, Unknown
from surefill_infra.errors import Unavailable
from surefill_matcher.interface.operator_client import MatcherOperatorClient
from surefill_matcher.interface.wire import Reserved


class _Page(Protocol):
    @property
    def next_cursor(self) -> int | None: ...


T = TypeVar("T")
PageT = TypeVar("PageT", bound=_Page)


def require_reply(reply: T | Refused | Unknown, service: str = "executor") -> T:
    """Return `reply`, or raise `CommandError` if it is `Refused` and `Unavailable` if it is `Unknown`."""
    if isinstance(reply, Unknown):
        raise Unavailable(f"the {service} did not respond ({reply.cause})")
    if isinstance(reply, Refused):
        advice = "; set OPERATOR_TOKEN" if reply.status in (401, 403) else ""
        raise CommandError(f"the {service} refused: {reply.error}{advice}")
    return reply


def require_reply_or_none(reply: T | Refused | Unknown, service: str = "executor") -> T | None:
    """Like `require_reply`, but return None for HTTP 404."""
    return None if isinstance(reply, Refused) and reply.status == 404 else require_reply(reply, service)


async def iterate_pages(
    fetch_page: Callable[[int], Awaitable[PageT | Refused | Unknown]], service: str = "executor"
) -> AsyncIterator[PageT]:
    """Yield every page. `fetch_page` takes the cursor."""
    cursor: int | None = 0
    while cursor is not None:
        yield (page := require_reply(await fetch_page(cursor), service))
        cursor = page.next_cursor


def iterate_settlement_pages(executor: ExecutorClient, **filters: Any) -> AsyncIterator[wire.Page]:
    """Yield the pages of settlements that match `filters`, which are fields of `wire.ListQuery`."""
    return iterate_pages(lambda cursor: executor.page(wire.ListQuery(cursor=cursor, limit=1000, **filters)))


async def fetch_settlements(executor: ExecutorClient, **filters: Any) -> list[wire.Settlement]:
    return [s async for page in iterate_settlement_pages(executor, **filters) for s in page.settlements]


async def fetch_reservations(matcher: MatcherOperatorClient | None) -> list[Reserved]:
    if matcher is None:
        return []
    pages = iterate_pages(matcher.fetch_reservations, "matcher")
    return [reservation async for page in pages for reservation in page.reservations]
