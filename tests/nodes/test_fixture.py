"""The public pytest fixtures, on Anvil and on Hardhat."""

import pytest
from eth_utils import to_checksum_address

from surefill.devnet.chain import derive_address
from tests.commands.deployment import run_surefill
from tests.nodes.caller import assert_settles_in, is_successful, send_request
from tests.nodes.installed import run_hardhat
from tests.support.contracts import SampleContracts, load_test_artifact
from tests.support.trades import Trade

SLOW = [pytest.mark.slow, pytest.mark.timeout(600)]
NODES_OWN_KEY = "0xac0974bec39a17e36ba4a6b4d238ff944bacb478cbed5efcae784d7bf4f2ff80"
"""The first of the public test accounts that Anvil and Hardhat fund."""


@pytest.fixture(
    scope="module",
    params=[None, pytest.param(2, marks=SLOW), pytest.param(3, marks=SLOW)],
    ids=["anvil", "hardhat2", "hardhat3"],
)
def surefill_rpc_url(request, tmp_path_factory):
    if request.param is None:
        yield None
        return
    with run_hardhat(request.param, tmp_path_factory.mktemp("hardhat")) as url:
        yield url


def check_forced_outcomes(executor, path, build_call):
    late, failed, corrected, plain = (build_call() for _ in range(4))
    with executor.force_timeout():
        assert send_request(executor, path, late.body)["receipt_status"] == "timeout"
    assert is_successful(executor, path, late.body)
    with executor.force_revert("out of margin"):
        assert not is_successful(executor, path, failed.body)
    assert send_request(executor, f"/v1/settlements/{failed.id}")["revert"]["args"] == ["out of margin"]
    with executor.force_correction():
        assert is_successful(executor, path, corrected.body)
    last = send_request(executor, f"/v1/settlements/{corrected.id}")["history"][-1]
    assert (last["type"], last["state"]) == ("corrected", "reverted")
    assert is_successful(executor, path, plain.body)
    assert [call.count_fills() for call in (late, failed, corrected, plain)] == [1, 0, 0, 1]


def test_the_helpers_force_each_outcome_of_a_trade(surefill_executor, surefill_devnet):
    check_forced_outcomes(surefill_executor, "/execute", lambda: Trade.create_signed(surefill_devnet))


class TestBatched:
    @pytest.fixture
    def surefill_settings(self, surefill_devnet):
        return {"BATCHER_ADDRESS": surefill_devnet.batcher}

    def test_the_helpers_force_each_outcome_of_an_item(self, surefill_executor, surefill_devnet):
        check_forced_outcomes(surefill_executor, "/execute", lambda: Trade.create_signed(surefill_devnet))


class TestWithNoVenue:
    @pytest.fixture
    def contracts(self, surefill_chain):
        return SampleContracts.deploy(surefill_chain)

    @pytest.fixture
    def surefill_settings(self, contracts, tmp_path):
        return {"CONTRACTS_FILE": contracts.write(tmp_path / "contracts.toml"), "PRIVATE_KEY": NODES_OWN_KEY}

    def test_the_helpers_force_each_outcome_of_a_call_from_the_nodes_own_key(
        self, surefill_executor, contracts
    ):
        check_forced_outcomes(surefill_executor, "/v1/calls", contracts.build_increment)
        counter = surefill_executor.w3.eth.contract(
            to_checksum_address(contracts.counter), abi=load_test_artifact("counter").abi
        )
        assert is_successful(surefill_executor, "/v1/calls", (call := contracts.build_increment()).body)
        assert counter.functions.counts(int(call.body["args"][0])).call() == 1


@pytest.mark.slow
def test_deploy_venue_prepares_a_directory_in_which_the_executor_settles(surefill_chain, tmp_path):
    result = run_surefill("deploy-venue", "--rpc-url", surefill_chain.rpc_url, "--traders=2", cwd=tmp_path)
    assert result.code == 0, result
    assert_settles_in(tmp_path / "devnet")


def test_w3_deploys_and_calls_a_contract_as_the_owner(surefill_chain):
    w3, token = surefill_chain.w3, load_test_artifact("token")
    deployment = w3.eth.contract(abi=token.abi, bytecode=token.bytecode).constructor().transact()
    contract = w3.eth.contract(
        w3.eth.wait_for_transaction_receipt(deployment)["contractAddress"], abi=token.abi
    )
    assert contract.functions.owner().call().lower() == derive_address(surefill_chain.owner_key)
