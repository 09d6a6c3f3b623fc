"""`/console`. The page holds no data, so anybody may load it. Its requests need a token."""

from pathlib import Path
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field

from surefill_executor.console.activity import Period, RecentActivity
from surefill_executor.journal.store import Journal
from surefill_infra.evm.hash_input import describe_malformed_hash, parse_pasted_hash
from surefill_infra.evm.native_currency import get_currency_symbol
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute

MAX_SEARCH_LENGTH = 500

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types with no policy: the browser itself refuses to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Activity(BaseModel, frozen=True):
    now: float
    """The executor's clock, from which the page computes ages."""
    operator: str | None
    read_only: bool
    coin: str
    seconds: list[Period]
    last_minute: Period


class Search(BaseModel, frozen=True):
    text: Annotated[str, Field(max_length=MAX_SEARCH_LENGTH)] = ""


class ParsedSearch(BaseModel, frozen=True):
    tx_hash: str | None
    damage: str | None
    """A description of the text, if it is a malformed hash."""


class ConsoleApi:
    def __init__(self, journal: Journal, chain_id: int) -> None:
        self._journal, self._chain_id, self._activity = journal, chain_id, RecentActivity()
        directory = Path(__file__).with_name("static")
        self._files = {file.name: file for file in directory.iterdir() if file.suffix in _CONTENT_TYPES}
        journal.feed.listeners.append(lambda changes: self._activity.count_changes(changes, journal.now()))

    def build_routes(self) -> list[HttpRoute]:
        return [
            HttpRoute(method="GET", path="/console", handler=self.get_file, access=Access.PUBLIC),
            HttpRoute(method="GET", path="/console/", handler=self.redirect_to_index, access=Access.PUBLIC),
            HttpRoute(method="GET", path="/console/activity", handler=self.get_activity, access=Access.READ),
            HttpRoute(method="GET", path="/console/search", handler=self.parse_search, access=Access.READ),
            HttpRoute(method="GET", path="/console/{name}", handler=self.get_file, access=Access.PUBLIC),
        ]

    async def get_file(self, request: HttpRequest) -> web.Response:
        if (file := self._files.get(request.request.match_info.get("name", "index.html"))) is None:
            raise HttpError(404, "the console has no such file")
        content_type = _CONTENT_TYPES[file.suffix]
        return web.Response(
            body=file.read_bytes(), content_type=content_type, charset="utf-8", headers=_HEADERS
        )

    async def redirect_to_index(self, request: HttpRequest) -> web.Response:
        """Drop the trailing slash. The page's links are relative, to work behind a proxy's prefix."""
        return web.Response(status=308, headers={"Location": "../console"})

    async def get_activity(self, request: HttpRequest) -> Activity:
        now = self._journal.now()
        return Activity(
            now=now,
            operator=request.operator,
            read_only=request.read_only,
            coin=get_currency_symbol(self._chain_id),
            seconds=self._activity.list_seconds(now),
            last_minute=self._activity.summarize_last_minute(now),
        )

    async def parse_search(self, request: HttpRequest) -> ParsedSearch:
        text = request.parse_query(Search).text
        return ParsedSearch(tx_hash=parse_pasted_hash(text), damage=describe_malformed_hash(text))
