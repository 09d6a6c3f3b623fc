"""Fixtures for the tests of your own code. pytest loads this on every run, so the imports are lazy."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from surefill.devnet import DevChain, Devnet
    from surefill.testing import RunningExecutor


@pytest.fixture
def surefill_rpc_url() -> str | None:
    """Override this with the URL of your own Anvil or Hardhat. By default, each test starts an Anvil."""
    return None


@pytest.fixture
def surefill_settings() -> dict[str, object]:
    """Override this to set the executor's settings, such as `CONTRACTS_FILE`."""
    return {}


@pytest.fixture
def surefill_chain(surefill_rpc_url: str | None) -> Iterator["DevChain"]:
    """A chain with funded keys and no contracts. Deploy your own with its `w3`."""
    from surefill.devnet.anvil import run_anvil
    from surefill.devnet.chain import attach_to_node

    if surefill_rpc_url:
        yield attach_to_node(surefill_rpc_url)
    else:
        with run_anvil() as chain:
            yield chain


@pytest.fixture
def surefill_devnet(surefill_chain: "DevChain") -> "Devnet":
    """The same chain, with the reference venue and funded traders."""
    from surefill.devnet import deploy_venue

    return deploy_venue(surefill_chain)


@pytest.fixture
def surefill_executor(
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    surefill_settings: dict[str, object],
) -> Iterator["RunningExecutor"]:
    """An executor with an empty journal, and helpers that force a revert, a timeout or a correction."""
    from surefill.testing import run_executor

    settings = surefill_settings
    if "RPC_URL" not in settings:
        has_contracts = bool({"CONTRACTS_FILE", "MATCHING_ADDRESS"} & settings.keys())
        needs_venue = "surefill_devnet" in request.fixturenames or not has_contracts
        chain = request.getfixturevalue("surefill_devnet" if needs_venue else "surefill_chain")
        settings = chain.settings() | settings
    with run_executor(tmp_path_factory.mktemp("surefill-executor"), settings) as executor:
        yield executor
