import pytest

from tests.commands.deployment import start_deployment
from tests.support.forked import preload_modules

preload_modules("web3")


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    """Both services, shared between tests. Each test must leave them running, mining and unpaused."""
    with start_deployment(tmp_path_factory.mktemp("deployment"), "executor", "matcher") as deployment:
        yield deployment


@pytest.fixture
def isolated_deployment(tmp_path):
    """A devnet with no service started."""
    with start_deployment(tmp_path) as deployment:
        yield deployment
