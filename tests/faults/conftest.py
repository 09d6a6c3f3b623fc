import os
import zlib

import pytest
from pydantic import SecretStr

pytest.register_assert_rewrite("tests.faults.scenario")

from surefill_infra.evm.rpc import Nodes  # noqa: E402
from tests.faults.scenario import Scenario  # noqa: E402
from tests.support.chain import Chain  # noqa: E402
from tests.support.stores import PostgresStore, SqliteStore  # noqa: E402


@pytest.fixture
def chain(net):
    return Chain(net)


@pytest.fixture
async def create_nodes(cluster):
    """A function that creates the product's RPC client for a URL, for tests that need no executor."""

    def connect(url):
        nodes = Nodes.from_urls([SecretStr(url)])
        cluster.push_async_callback(nodes.close)
        return nodes

    return connect


@pytest.fixture
async def nodes(create_nodes, node):
    return create_nodes(node.url)


@pytest.fixture
def store_faults(request, store, store_url):
    if store == "sqlite":
        return SqliteStore(store_url)
    return PostgresStore(store_url, request.getfixturevalue("postgres"))


@pytest.fixture
async def scenario(request, cluster, node, chain, store_url):
    """An executor behind `node`, configured by the test's `settings` mark. Its log must show no unexpected
    error.

    Each test starts with a different settlement kind, so one run of the suite covers all kinds. Set
    KIND_SHIFT from 1 to 6 to run each test with the other kinds.
    """
    marks = reversed(list(request.node.iter_markers("settings")))
    settings = {name: value for mark in marks for name, value in mark.kwargs.items()}
    start = not request.node.get_closest_marker("no_autostart")
    calls = not request.node.get_closest_marker("trades_only")
    executor = await cluster.add_executor(
        start=start, calls=calls, RPC_URL=node.url, DATABASE_URL=store_url, **settings
    )
    first_kind_index = zlib.crc32(request.node.name.encode()) + int(os.environ.get("KIND_SHIFT", "0"))
    request_stream = (
        cluster.request_factory.cycle_kinds(first_kind_index)
        if calls
        else iter(lambda: cluster.request_factory.create_request("trade"), None)
    )
    yield Scenario(executor, node, chain, request_stream)
    for service in cluster.services:
        assert not [
            line for line in service.log.splitlines() if "Traceback" in line or "unexpected_error" in line
        ]


@pytest.fixture
def executor(scenario):
    return scenario.executor
