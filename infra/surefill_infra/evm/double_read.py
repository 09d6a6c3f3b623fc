"""A second read, for decisions that one incorrect reply from a node must not determine."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def fetch_twice(
    fetch: Callable[[], Awaitable[T]], *, unless: Callable[[T], object] = lambda first: False
) -> tuple[T, T]:
    """Return two consecutive results of `fetch`. If `unless(first)` is true, return `(first, first)`."""
    first = await fetch()
    return first, first if unless(first) else await fetch()
