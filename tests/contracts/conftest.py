import json
from pathlib import Path

import pytest

from surefill.devnet import devnet

DATA = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture(scope="module")
def shared_net(tmp_path_factory):
    with devnet(tmp_path_factory.mktemp("devnet")) as net:
        yield net


@pytest.fixture
def net(shared_net):
    """One devnet for the module, reverted to a snapshot after each test."""
    snapshot = shared_net.rpc("evm_snapshot")
    yield shared_net
    shared_net.rpc("evm_setAutomine", True)
    assert shared_net.rpc("evm_revert", snapshot)


@pytest.fixture(scope="session")
def recorded():
    """A function that reads a file recorded from a deployed venue's contracts."""

    def read_recording(name):
        if not (DATA / name).exists():
            pytest.skip(f"the recorded {name} is not beside this checkout")
        return json.loads((DATA / name).read_bytes())

    return read_recording
