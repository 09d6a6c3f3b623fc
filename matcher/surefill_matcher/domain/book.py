"""One market's free quantities, in price-time order."""

from collections.abc import Iterator

from sortedcontainers import SortedDict, SortedList

from surefill_matcher.domain.orders import Order


class Side:
    def __init__(self, *, is_bid: bool) -> None:
        self._sign = -1 if is_bid else 1
        self._queue: SortedList[tuple[int, int, str]] = SortedList()
        self._sizes: SortedDict[int, int] = SortedDict()

    def resize_order(self, order: Order, old_size: int, new_size: int) -> int:
        """Return the previous size of its level. A re-added order keeps its time priority."""
        rank = self._sign * order.signed.terms.limit_price
        if not old_size:
            self._queue.add((rank, order.seq, order.signed.id))
        elif not new_size:
            self._queue.remove((rank, order.seq, order.signed.id))
        old_level_size = self._sizes.get(rank, 0)
        if size := old_level_size + new_size - old_size:
            self._sizes[rank] = size
        else:
            del self._sizes[rank]
        return old_level_size

    def __iter__(self) -> Iterator[str]:
        """Iterate over the order ids, best first."""
        return (order_id for _, _, order_id in self._queue)

    def reaches_price(self, price: int) -> bool:
        """Return whether any order is at `price` or better."""
        return bool(self._sizes) and self._queue[0][0] <= self._sign * price

    def iterate_up_to(self, price: int, worse_than: int | None = None) -> Iterator[str]:
        """Yield the ids of orders at `price` or better but worse than `worse_than`, best first."""
        entries = self._queue.irange((self._sign * worse_than + 1, 0, "")) if worse_than else self._queue
        for rank, _, order_id in entries:
            if rank > self._sign * price:
                return
            yield order_id

    def get_size_at(self, price: int) -> int:
        return self._sizes.get(self._sign * price, 0)

    def list_levels(self, depth: int | None = None) -> list[tuple[int, int]]:
        """Return prices and sizes, best first."""
        return [(self._sign * rank, self._sizes[rank]) for rank in self._sizes.islice(stop=depth)]


class Book:
    def __init__(self) -> None:
        self.bids, self.asks = Side(is_bid=True), Side(is_bid=False)

    def get_side(self, is_bid: bool) -> Side:
        return self.bids if is_bid else self.asks
