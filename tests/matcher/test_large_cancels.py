"""A cancel or an expiry of many orders takes several commits, and none of those orders matches meanwhile."""

import pytest

from surefill_matcher.domain import cancellation, failures, replacement
from surefill_matcher.domain.cancellation import BULK_CANCELS_PER_COMMIT
from surefill_matcher.domain.errors import ConflictError
from tests.matcher.offline import OfflineMatcher, build_insufficient_funds, format_address
from tests.matcher.running import SYMBOL

SELLER, BUYER, BACKUP = 1, 2, 3
ORDER_COUNT = 2 * BULK_CANCELS_PER_COMMIT + 1

CANCEL_ACTIONS = {
    "requested": lambda engine: cancellation.cancel_all(engine.ledger, format_address(SELLER), "digest", 60),
    "insufficient_funds": lambda engine: failures.cancel_invalid_orders(
        engine.ledger, build_insufficient_funds("0")
    ),
    "expired": lambda engine: engine.advance_clock(10),
}


def create_full_book():
    engine = OfflineMatcher()
    asks = [engine.place_order(SELLER, False, 100, 1, expiry=10) for _ in range(ORDER_COUNT)]
    engine.ledger.mark_committed()
    return engine, asks


@pytest.mark.parametrize("reason", CANCEL_ACTIONS)
def test_orders_stop_matching_at_once_and_are_cancelled_in_chunks(reason):
    engine, asks = create_full_book()
    ledger, chunks = engine.ledger, []
    other = engine.place_order(BACKUP, False, 101, 1)
    CANCEL_ACTIONS[reason](engine)
    engine.place_order(BUYER, True, 101, 2, kind="ioc")
    assert [fill.maker_id for fill in engine.newest.fills] == [other]
    while chunk := [ledger.orders[id].cancel_reason for id in asks if id in ledger.changes.orders]:
        chunks.append(chunk)
        ledger.mark_committed()
        cancellation.process_cancel_backlog(ledger)
    assert chunks == [[reason] * BULK_CANCELS_PER_COMMIT] * 2 + [[reason]]


def test_cancel_all_is_stored_as_done_with_its_last_order_and_skips_later_ones():
    engine, asks = create_full_book()
    ledger, stored = engine.ledger, []
    assert CANCEL_ACTIONS["requested"](engine) == ORDER_COUNT
    later = engine.place_order(SELLER, False, 100, 1)
    last = ledger.orders[asks[-1]]
    with pytest.raises(ConflictError, match="cancelled"):
        replacement.replace_order(ledger, last, last.signed._replace(id="new", key="new"))
    for _ in range(3):
        stored.append(list(ledger.changes.spent_digests))
        ledger.mark_committed()
        cancellation.process_cancel_backlog(ledger)
    assert stored == [[], [], ["digest"]] and list(ledger.orders) == [later]


@pytest.mark.slow
async def test_many_orders_are_fully_listed_and_their_cancel_is_durable_once_acknowledged(matcher_only):
    async with matcher_only.create_client(0) as client:
        signed = [await client.sign(SYMBOL, "sell", price=100, size=1) for _ in range(ORDER_COUNT)]
        for start in range(0, ORDER_COUNT, 400):
            await client.batch(orders=signed[start : start + 400])
        page = await client.orders(limit=ORDER_COUNT - 100)
        listed = page.orders + (await client.orders(limit=1000, cursor=page.next_cursor)).orders
        assert [order.nonce for order in reversed(listed)] == [item.action_json.nonce for item in signed]
        assert await client.cancel_all() == ORDER_COUNT
        matcher_only.matcher.kill()
    await matcher_only.matcher.start()
    assert await matcher_only.get_book() == [[], []]
