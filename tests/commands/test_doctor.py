import asyncio

from surefill.devnet import devnet
from tests.support.chain import derive_address
from tests.support.node_faults import return_error
from tests.support.node_proxy import NodeProxy


def list_failed_checks(result):
    failed = [check for check in result.json["checks"] if check["result"] == "failed"]
    assert result.code == 1 and all(check["mend"] for check in failed)
    return [check["name"] for check in failed]


def test_a_valid_setup_passes_every_check(deployment):
    result = deployment.run("doctor", "--json")
    passed = {check["name"] for check in result.json["checks"] if check["result"] == "ok"}
    assert result.code == 0
    assert passed >= {
        "node",
        "contracts",
        "authorisation",
        "balance",
        "store",
        "timeouts",
        "executor",
        "matcher",
    }


def test_one_run_reports_every_failure_and_no_secret(deployment):
    key = "0x" + "42" * 32
    urls = f"{deployment.unreachable_url}/my-secret-key,{deployment.net.rpc_url}"
    result = deployment.run("doctor", "--json", RPC_URL=urls, PRIVATE_KEY=key, PENDING_DEADLINE_S=5)
    assert list_failed_checks(result) == ["node", "authorisation", "balance"]
    assert (
        f"setTradeExecutor({derive_address(key)}, true)" in result.out
        and "Raise PENDING_DEADLINE_S" in result.out
    )
    assert not any(
        secret in result.out + result.err for secret in ("my-secret-key", deployment.net.rpc_url, key[2:])
    )


def test_a_wrong_chain_id_or_address_is_reported(deployment):
    assert list_failed_checks(deployment.run("doctor", "--json", CHAIN_ID=1)) == ["chain id"]
    assert list_failed_checks(
        deployment.run("doctor", "--json", MATCHING_ADDRESS=deployment.net.batcher)
    ) == [
        "contracts",
        "store",
    ]


def test_a_store_bound_to_another_chain_is_reported(deployment, tmp_path):
    with devnet(tmp_path, anvil_args=["--timestamp=1"]) as restarted:
        assert list_failed_checks(deployment.run("doctor", "--json", RPC_URL=restarted.rpc_url)) == ["store"]


async def test_unsupported_rpc_methods_are_reported_with_their_consequences(deployment):
    async with NodeProxy.run_for_upstream(deployment.net.rpc_url) as node:
        for method in ("eth_getBlockReceipts", "eth_getLogs"):
            node.on(method, return_error(f"the method {method} does not exist", code=-32601))
        result = await asyncio.to_thread(deployment.run, "doctor", "--json", RPC_URL=node.url)
    checks = {check["name"]: check for check in result.json["checks"]}
    assert (result.code, checks["eth_simulateV1"]["detail"]) == (0, "RPC_URL[0]: supported")
    assert "missing; each transaction costs a call" in checks["eth_getBlockReceipts"]["detail"]
    assert checks["eth_getLogs"]["result"] == "warning" and "audits" in checks["eth_getLogs"]["mend"]
