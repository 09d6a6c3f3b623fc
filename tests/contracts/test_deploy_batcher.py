"""`surefill deploy-batcher` for user contracts. tests/commands covers it for a venue."""

import pytest

from surefill.devnet.anvil import run_anvil
from surefill.testing import run_executor
from surefill_contracts import batcher
from tests.commands.deployment import run_surefill
from tests.nodes.caller import is_successful
from tests.support.contracts import SampleContracts


@pytest.mark.slow
def test_deploy_batcher_allows_only_batched_functions_and_needs_no_venue(tmp_path):
    with run_anvil() as chain:
        contracts, file = SampleContracts.deploy(chain), tmp_path / "contracts.toml"
        contracts.write(file)
        result = run_surefill("deploy-batcher", "--yes", cwd=tmp_path, **chain.settings())
        assert result.code == 2 and "nothing to batch" in result.err, result

        file.write_text(file.read_text().replace("batched = false", "batched = true", 1))
        deployed = run_surefill("deploy-batcher", "--yes", "--json", cwd=tmp_path, **chain.settings()).json
        address, increment, payout = (
            deployed["batcher_address"],
            contracts.build_increment(),
            contracts.build_payout(),
        )
        assert (len(deployed["functions"]), deployed["owner_call"]) == (3, None)
        assert [
            chain.call_uint(address, batcher.encode_allowed(c.to, c.data)) for c in (increment, payout)
        ] == [1, 0]

        with run_executor(tmp_path, chain.settings() | {"BATCHER_ADDRESS": address}) as executor:
            assert is_successful(executor, "/v1/calls", increment.body)
        assert increment.count_fills() == 1
        assert chain.rpc(
            "eth_getLogs", {"address": address, "topics": [batcher.SETTLED_TOPIC], "fromBlock": "0x0"}
        )
