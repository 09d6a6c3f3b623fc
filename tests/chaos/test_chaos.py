"""Very small runs, which keep `make chaos` working and able to fail."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from tests.chaos import runner
from tests.chaos.audit import Audit
from tests.chaos.callers import TrackedRequest
from tests.chaos.profile import PROFILES
from tests.support.chain import Chain
from tests.support.node_proxy import ANY
from tests.support.postgres import Postgres, find_binaries
from tests.support.proxy import RequestGate
from tests.support.trades import Trade


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["direct", "cluster"])
async def test_records_match_the_chain_after_a_short_run(request, tmp_path, name):
    """The audit requires every request to have settled. The number of matches depends on timing."""
    profile = replace(PROFILES[name], settlements=60, kills=3, seed=1)
    if profile.is_clustered:
        request.getfixturevalue("postgres")  # Skips where it is absent. A failover needs a server of its own.
    with Postgres.run_server(find_binaries()) if profile.is_clustered else nullcontext() as postgres:
        audit, fault_counts = await runner.run_chaos(profile, tmp_path, postgres)
    assert not audit.violations
    assert audit.events["success"] and fault_counts["restore executor"] and fault_counts["restore matcher"]


async def test_the_audit_finds_each_kind_of_violation(net, node, executor):
    duplicated, revived, reorged, never_sent, unmined = tracked_requests = [
        TrackedRequest(Trade.create_signed(net)) for _ in range(5)
    ]
    await executor.execute(duplicated.body)
    net.transact(net.matching, node.sent[0].data, key=net.executor_keys[1])
    await executor.execute(revived.body)
    revived.cancelled = revived.released = True
    block = int((await executor.execute(reorged.body))["block_number"])
    node.on(ANY, RequestGate())
    await executor.submit(unmined.body)
    Chain(net).reorg(block)
    audit = Audit(net, node)
    await audit.check_executor(executor, tracked_requests)
    assert {kind: {id.partition(".")[0] for id in ids} for kind, ids in audit.violations.items()} == {
        "duplicated": {duplicated.request.id},
        "invented": {reorged.request.id},
        "revived": {revived.request.id},
        "lost": {never_sent.request.id, unmined.request.id},
        "stranded": {tracked.request.id for tracked in (duplicated, revived, reorged, unmined)},
    }
