"""A backlog of reservations goes to the executor in posts of a bounded size."""

from dataclasses import replace

import pytest

from surefill_matcher.settlement.updates import MAX_POST_BYTES, build_request, select_batch
from tests.matcher.offline import OfflineMatcher


@pytest.mark.parametrize(("manager_bytes", "backlog"), [(0, 1500), (60_000, 50), (MAX_POST_BYTES, 2)])
def test_a_post_contains_the_oldest_reservations_up_to_its_size_limit(manager_bytes, backlog):
    engine = OfflineMatcher()
    ledger = engine.ledger
    ledger.rules = replace(ledger.rules, manager_data=bytes(manager_bytes))
    for _ in range(backlog):
        engine.place_order(1, False, 100, 1)
        engine.place_order(2, True, 100, 1)
    ids = list(ledger.reservations)
    batch_ids = select_batch(ledger, ids)
    sizes = [len(build_request(ledger.reservations[id], ledger.orders).model_dump_json()) for id in batch_ids]
    assert batch_ids == ids[: len(batch_ids)] and len(batch_ids) < backlog
    assert sum(sizes[:-1]) < 1.25 * MAX_POST_BYTES and sum(sizes) > 0.75 * MAX_POST_BYTES
