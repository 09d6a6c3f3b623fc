"""Fixtures for every test. docs/testing.md shows them in use."""

import contextlib
import itertools
import os
import zlib
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from surefill.devnet import devnet  # noqa: E402
from surefill.node import NodeError  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402
from tests.support.postgres import Postgres, find_binaries  # noqa: E402

SEND_MODES = ("direct", "batched")
STORES = ("sqlite", "postgres")
LOG_TAIL_LINES = 80


def pytest_configure(config):
    config.addinivalue_line("markers", "send_modes(*names): run in these send modes; by default, both")
    config.addinivalue_line("markers", "stores(*names): run on these stores; with none, on both")
    config.addinivalue_line("markers", "one_case: run only one pair of send mode and store")
    config.addinivalue_line("markers", "devnet(**options): options of the test's devnet")
    config.addinivalue_line("markers", "settings(**values): settings of a fault test's executor")
    config.addinivalue_line("markers", "trades_only: a fault test settles no other kind")
    config.addinivalue_line("markers", "no_autostart: a fault test starts its executor itself")


def pytest_generate_tests(metafunc):
    """Parametrize by send mode and store. The test's name selects one quick case; the rest are slow.

    Direct sending on PostgreSQL adds nothing to the other three pairs, so it runs only with FULL_MATRIX set.
    """
    axes = {}
    for name, choices in (("send_mode", SEND_MODES), ("store", STORES)):
        if name in metafunc.fixturenames and (marker := metafunc.definition.get_closest_marker(f"{name}s")):
            axes[name] = marker.args or choices
    cases = list(itertools.product(*axes.values()))
    if len(cases) == 4 and not os.environ.get("FULL_MATRIX"):
        cases.remove(("direct", "postgres"))
    if axes:
        quick_case = cases[zlib.crc32(metafunc.definition.name.encode()) % len(cases)]
        if metafunc.definition.get_closest_marker("one_case") and not os.environ.get("FULL_MATRIX"):
            cases = [quick_case]
        marked = [pytest.param(*case, marks=() if case == quick_case else pytest.mark.slow) for case in cases]
        metafunc.parametrize(list(axes), marked)


def pytest_collection_modifyitems(items):
    """Run the simulation first, so that its long tests do not finish a parallel run on one core."""
    items.sort(key=lambda item: item.path.parent.name != "simulation")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (cluster := getattr(item, "cluster", None)):
        with contextlib.suppress(NodeError):
            report.sections.append(("Anvil's pool", str(cluster.net.rpc("txpool_inspect"))[:2000]))
        for service in cluster.services:
            tail = service.log.splitlines()[-LOG_TAIL_LINES:]
            report.sections.append((str(service.log_file), "\n".join(line[:2000] for line in tail)))
    return report


@pytest.fixture
def send_mode():
    return "direct"


@pytest.fixture
def store():
    return "sqlite"


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data, which holds data from the real venue and real nodes, is absent")
    return directory


@pytest.fixture
def net(request, tmp_path):
    marker = request.node.get_closest_marker("devnet")
    with devnet(tmp_path, **(marker.kwargs if marker else {})) as net:
        yield net


@pytest.fixture(scope="session")
def postgres():
    binaries = find_binaries()
    if not binaries:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL's initdb is not installed")
    with Postgres.run_server(binaries) as server:
        yield server


@pytest.fixture
def create_store(request, store, tmp_path):
    """A function that creates an empty store and returns its URL."""
    if store == "sqlite":
        files = (tmp_path / f"store-{index}.db" for index in itertools.count())
        yield lambda: f"sqlite:///{next(files)}"
        return
    server, urls = request.getfixturevalue("postgres"), []

    def create_database():
        urls.append(server.create_database())
        return urls[-1]

    yield create_database
    server.start()
    for url in urls:
        server.drop_database(url)


@pytest.fixture
def store_url(create_store):
    return create_store()


@pytest.fixture
async def cluster(request, tmp_path, net, send_mode, create_store):
    async with Cluster(tmp_path, net, batched=send_mode == "batched", create_store=create_store) as cluster:
        request.node.cluster = cluster
        yield cluster


@pytest.fixture
async def node(cluster):
    return await cluster.start_node_proxy()


@pytest.fixture
async def executor(cluster, node, store_url):
    """A running executor that reaches the chain through `node`."""
    return await cluster.add_executor(RPC_URL=node.url, DATABASE_URL=store_url)
