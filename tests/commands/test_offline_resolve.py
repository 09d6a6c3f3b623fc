"""With the executor down, `resolve` predicts what the executor records after its restart."""

import pytest

from surefill_executor.domain import tags
from surefill_infra.evm.values import from_hex
from tests.commands.deployment import poll_until
from tests.support.chain import Chain
from tests.support.contracts import SampleContracts, load_test_artifact


@pytest.mark.send_modes()
def test_offline_verdicts_equal_what_the_executor_records(isolated_deployment, send_mode):
    deployment, net, chain = isolated_deployment, isolated_deployment.net, Chain(isolated_deployment.net)
    contracts, is_batched = SampleContracts.deploy(net), send_mode == "batched"
    contracts.write(deployment.directory / "contracts.toml", batched=is_batched)
    settings = {"BATCHER_ADDRESS": net.batcher if is_batched else ""}
    deployment.start("executor", **settings)
    chain.pause_automine()
    ids = [
        deployment.submit_trade()[0].id,
        *(
            deployment.submit_settlement(call.body)["id"]
            for call in (contracts.build_increment(), contracts.build_payout())
        ),
    ]
    displaced = deployment.submit_trade()[1]
    deployment.kill("executor")

    net.rpc("anvil_dropTransaction", displaced["tx_hash"])
    competing_tx = chain.send(chain.sign(net.executor_keys[0], displaced["attempts"][0]["nonce"]))
    deployment.front_run(contracts.counter, load_test_artifact("counter").encode_call("setPaused", True))
    deployment.front_run(contracts.token, load_test_artifact("token").encode_call("setReturnsFalse", True))
    chain.mine()
    ids.append(displaced["id"])
    result = deployment.run("resolve", *ids, "--json")
    assert [answer["outcome"] for answer in result.json["answers"]] == ["settled", *["not_settled"] * 3]
    predicted = [answer["settlements"][0] for answer in result.json["answers"]]
    assert [s["reason"] for s in predicted] == [None, None, "no_proof", "nonce_taken"]
    assert (predicted[1]["revert"]["name"], predicted[3]["replaced_by"]) == ("Paused", competing_tx.hash)

    net.rpc("evm_setAutomine", True)
    deployment.start("executor", **settings)
    for settlement in predicted:
        recorded = deployment.wait_for_state(settlement["id"], settlement["state"])
        assert all(
            recorded[name] == settlement[name] for name in ("tx_hash", "block_hash", "detail", "revert")
        )


def test_a_reorged_success_is_open(isolated_deployment):
    _, record = isolated_deployment.start("executor").settle_trade()
    isolated_deployment.kill("executor")
    Chain(isolated_deployment.net).reorg(int(record["block_number"]))
    poll_until(lambda: not isolated_deployment.net.rpc("eth_getTransactionReceipt", record["tx_hash"]))
    result = isolated_deployment.run("resolve", record["tx_hash"])
    assert result.code == 4 and "the journal has 1 success" in result.out and "Keep the pair" in result.out


def test_our_call_under_another_hash_is_settled_and_a_lost_journals_transaction_is_open(isolated_deployment):
    deployment, net, chain = (
        isolated_deployment.start("executor"),
        isolated_deployment.net,
        Chain(isolated_deployment.net),
    )
    chain.pause_automine()
    records = [deployment.submit_trade()[1] for _ in range(2)]
    deployment.kill("executor")
    our_calldata = from_hex(net.rpc("eth_getTransactionByHash", records[0]["tx_hash"])["input"])
    net.rpc("anvil_dropAllTransactions")
    trailer = tags.encode_trailer(tags.Tag([tags.hash_id("another id")], None), nonce=2)
    for nonce, data in enumerate((our_calldata, b"another call" + trailer), start=1):
        chain.send(chain.sign(net.executor_keys[0], nonce, to=net.matching, data=data, gas=1_000_000))
    chain.mine()
    result = deployment.run("resolve", *(record["id"] for record in records), "--json")
    assert [answer["outcome"] for answer in result.json["answers"]] == ["settled", "open"]
