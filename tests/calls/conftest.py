import pytest

from tests.support.probe_contracts import ProbeContracts


@pytest.fixture
def probes(cluster, node):
    yield ProbeContracts(cluster, node)
    assert not any("Traceback" in service.log for service in cluster.services)
