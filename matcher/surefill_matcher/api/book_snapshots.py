"""The committed books as JSON. A commit encodes only the levels that it changed; a read joins them."""

from collections import defaultdict

import orjson
from cachetools import FIFOCache
from sortedcontainers import SortedDict

from surefill_matcher.domain.amounts import to_text
from surefill_matcher.domain.ledger import Ledger

MAX_CACHED_DEPTHS = 4


class BookSnapshots:
    def __init__(self) -> None:
        self._sides = defaultdict[tuple[str, bool], "SortedDict[int, bytes]"](SortedDict)
        self._cache = defaultdict[str, FIFOCache[int | None, bytes]](lambda: FIFOCache(MAX_CACHED_DEPTHS))

    def load_books(self, ledger: Ledger) -> None:
        self._sides.clear()
        self._cache.clear()
        for symbol, book in ledger.books.items():
            for is_bid in (True, False):
                for price, size in book.get_side(is_bid).list_levels():
                    self._set_level(symbol, is_bid, price, size)

    def update_levels(self, ledger: Ledger) -> None:
        for (symbol, is_bid, price), old_size in ledger.changes.levels.items():
            if (size := ledger.books[symbol].get_side(is_bid).get_size_at(price)) != old_size:
                self._set_level(symbol, is_bid, price, size)

    def get_json(self, symbol: str, depth: int | None) -> bytes:
        """Return a `wire.Book` as JSON, cached until the book changes."""
        cached = self._cache[symbol]
        if depth not in cached:
            bids, asks = (self._join_levels(symbol, is_bid, depth) for is_bid in (True, False))
            cached[depth] = b'{"symbol":%b,"bids":[%b],"asks":[%b]}' % (orjson.dumps(symbol), bids, asks)
        return cached[depth]

    def _join_levels(self, symbol: str, is_bid: bool, depth: int | None) -> bytes:
        side = self._sides[symbol, is_bid]
        return b",".join(map(side.__getitem__, side.islice(stop=depth)))

    def _set_level(self, symbol: str, is_bid: bool, price: int, size: int) -> None:
        side, rank = self._sides[symbol, is_bid], -price if is_bid else price
        if size:
            side[rank] = f'{{"price":"{to_text(price)}","size":"{to_text(size)}"}}'.encode()
        else:
            del side[rank]
        self._cache.pop(symbol, None)
