"""Oversized calls are rejected before they are encoded, and caches are bounded by bytes."""

import tracemalloc
from types import SimpleNamespace

import pytest

from surefill.wire import CallRequest
from surefill_executor.adapters.abi.arguments import Parameters
from surefill_executor.adapters.abi.calls import check_size
from surefill_executor.adapters.registry import Adapters
from surefill_executor.domain.settlement import Change, Settlement
from surefill_executor.domain.states import State
from surefill_executor.journal import feed
from surefill_executor.journal.cache import Cache
from surefill_executor.publishing import event_cache
from surefill_executor.settings import ExecutorSettings
from surefill_infra.evm.profile import Profile
from surefill_infra.http import HttpError
from tests.calls.test_abi_adapter import SHOP, build_body, load_allow_list


def test_an_oversized_call_is_rejected_without_encoding_or_decoding(tmp_path, monkeypatch):
    load_allow_list(tmp_path)
    settings = ExecutorSettings(
        _env_file=None, rpc_url="http://127.0.0.1:1", chain_id=1, contracts_file=tmp_path / "contracts.toml"
    )
    adapters = Adapters(settings, Profile())
    largest, rejection = adapters.prepare_settlement(
        CallRequest(id="a", **build_body("grid", [[[[1] * 4000]]]))
    )
    assert rejection is None and len(largest.call.data) > 128_000
    check_size(CallRequest(id="a", args=[[[1]] * 4000]), 128_000)

    monkeypatch.delattr(Parameters, "encode_arguments")
    monkeypatch.delattr(Parameters, "check_encoding")
    for field, body in [
        ("args", build_body("grid", [[[[]] * 300_000]])),
        ("args", build_body("grid", {"cells": [[[1] * 60] * 60] * 60})),
        ("data", {"to": SHOP, "data": largest.call.data * 2}),
    ]:
        with pytest.raises(HttpError) as raised:
            adapters.prepare_settlement(CallRequest(id="a", **body))
        assert (raised.value.status, raised.value.field) == (413, field)


async def test_recent_events_use_bounded_memory_regardless_of_log_size():
    recent = feed.Feed(database=None, cursor=0)
    pages = event_cache.EventCache(SimpleNamespace(feed=recent, identity="journal"))
    tracemalloc.start()
    try:
        for seq in range(1, 1201):
            logs = [{"data": f"{seq:060000}"}]
            settlement = Settlement(seq, str(seq), 0, State.SUCCESS, version=seq, logs=logs)
            recent.publish_changes([Change(seq, State.SUCCESS, 0, settlement)])
            assert [event.seq for event in await pages.read_page(seq - 1, 10)] == [seq]
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 1.2 * (feed.MAX_RECENT_BYTES + event_cache.MAX_CACHED_BYTES)
    assert await recent.wait_for_outcome(Settlement(1200, "1200", 0, State.PENDING), 0) is settlement


def test_a_large_open_settlement_is_not_cached():
    cache, small = Cache(), Settlement(1, "a", 0, State.QUEUED)
    cache.put_committed([small, small._replace(seq=2, depends_on=("x" * 256,) * 1000)], [])
    assert cache.settlements == {1: small}
