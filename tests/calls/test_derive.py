"""Derive's action modules, multiple trade modules, and the errors and gas limits of margined markets."""

import json

import pytest

from surefill.wire import ActionRequest, CallRequest
from surefill_contracts.batcher import Version
from surefill_executor.adapters.registry import Adapters
from surefill_executor.interface.wire import SettlementRequest
from surefill_executor.settings import ExecutorSettings
from surefill_infra.evm.profile import build_profile
from surefill_infra.evm.values import ONE, from_hex, to_hex
from tests.support.chain import Chain
from tests.support.trades import Trade

BOTH_BATCHERS = [
    "direct",
    "batched",
    pytest.param("batched", marks=pytest.mark.devnet(batcher_version=Version.FIRST), id="first batcher"),
]


def convert_to_actions(trade):
    match = SettlementRequest(**trade)
    return {name: trade[name] for name in ("actions", "signatures")} | {
        "action_data": to_hex(match.order_data.encode())
    }


@pytest.mark.parametrize("send_mode", BOTH_BATCHERS)
async def test_a_withdrawal_settles_once_with_or_without_an_id(cluster, net):
    executor = await cluster.add_executor(ACTION_MODULES=cluster.request_factory.withdrawal_module)
    withdrawal, account = cluster.request_factory.create_request("withdrawal"), net.traders[0].subaccount_id
    balance = net.balance(account, "quote")
    first = await executor.execute(withdrawal.anonymous)
    assert (first["kind"], first["module"]) == ("action", cluster.request_factory.withdrawal_module)
    assert (first["logs"][0]["name"], first["logs"][0]["args"]["owner"]) == (
        "NonceUsed",
        net.traders[0].address,
    )
    refreshed = await executor.execute(withdrawal.anonymous | {"action_data": "0x01"})
    assert (refreshed["id"], refreshed["tx_hash"]) == (first["id"], first["tx_hash"])

    # Under a second id, it waits for the first and is then rejected without a transaction.
    duplicated, following, chain = (
        cluster.request_factory.create_request("withdrawal"),
        Trade.create_signed(net, buyer=2),
        Chain(net),
    )
    chain.pause_automine()
    await executor.submit(duplicated.body)
    await executor.wait_for_state(duplicated.id, "pending")
    await executor.submit(duplicated.body | {"id": "again"}, following.body)
    await executor.wait_for_state(following.id, "pending")
    async with chain.mine_in_background():
        duplicate = await executor.wait_for_state("again", "rejected", "reverted")
    assert (duplicate["state"], duplicate["revert"]["name"]) == ("rejected", "BM_NonceAlreadyUsed")
    assert net.balance(account, "quote") == balance - 2 * ONE


@pytest.mark.slow
async def test_trades_settle_on_each_module_and_are_validated_on_every_route(cluster, net):
    second, unlisted = net.add_trade_module(), net.add_trade_module()
    executor = await cluster.add_executor(
        TRADE_MODULE_ADDRESS=f"{net.trade_module}, {second}", ACTION_MODULES=second, FILLS_NEVER_REPEAT=None
    )
    for module in (net.trade_module, second):
        trade = Trade.create_signed(net, module=module)
        assert (await executor.execute(trade.body))["accepted"]
        assert net.filled(trade.taker.owner, trade.taker.nonce, module) == ONE
    assert (await executor.execute(Trade.create_signed(net, module=unlisted).body))[
        "field"
    ] == "module_address"

    full_fill = Trade.create_signed(net, module=second, amount=ONE).anonymous
    first = await executor.execute(convert_to_actions(full_fill))
    assert "OrderMatched" in [log["name"] for log in first["logs"]]
    assert (await executor.execute(full_fill))["tx_hash"] == first["tx_hash"]
    partial = await executor.execute(convert_to_actions(Trade.create_signed(net, module=second).anonymous))
    assert (partial.status, partial["field"]) == (400, "id")


@pytest.mark.stores
@pytest.mark.slow
async def test_a_submitted_trade_that_needs_an_id_is_rejected_synchronously(cluster, net):
    executor, chain = await cluster.add_executor(FILLS_NEVER_REPEAT=None), Chain(net)
    full_fill, partial = Trade.create_signed(net, amount=ONE), Trade.create_signed(net, amount=2 * ONE)
    rejected = await executor.post(
        "/v1/settlements", {"settlements": [full_fill.anonymous, partial.anonymous]}
    )
    assert (rejected.status, rejected["field"]) == (400, "settlements[1].id")
    assert (await executor.get("/v1/settlements"))["settlements"] == []

    # An order's last fill needs no id, whether the previous fill is mined, open, or in the same request.
    mined, open, same_request = (Trade.create_signed(net, amount=2 * ONE) for _ in range(3))
    assert (await executor.execute(mined.body))["accepted"]
    chain.pause_automine()
    await executor.submit(open.body)
    stored = await executor.submit(mined.anonymous, open.anonymous, same_request.body, same_request.anonymous)
    async with chain.mine_in_background():
        for item in stored:
            await executor.wait_for_state(item["id"], "success")
    assert [trade.count_fills() for trade in (mined, open, same_request)] == [2, 2, 2]


@pytest.mark.send_modes
async def test_risk_errors_are_decoded_and_an_oversized_match_is_rejected(cluster, net):
    asset = net.set_margined_market(increment=ONE)
    executor = await cluster.add_executor()
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    net.set_balance(net.traders[2].subaccount_id, "base", 0)
    unfunded = await executor.execute(Trade.create_signed(net, buyer=2, asset=asset).body)
    assert unfunded["error"] == "Error: SRM_PortfolioBelowMargin()"

    def build_match(makers, nonce):
        terms = {"price": 100 * ONE, "amount": makers * ONE}
        taker = net.sign_order(net.traders[0], is_bid=True, nonce=nonce, **terms)
        asks = [net.sign_order(net.traders[1], is_bid=False, nonce=nonce + n, **terms) for n in range(makers)]
        return net.request(taker, asks, ONE)

    net.set_burn(1_200_000)
    large = await executor.execute(build_match(16, 100))
    assert (large["state"], large["reason"], large["tx_hash"]) == ("rejected", "too_large", None)
    assert (await executor.execute(build_match(8, 200)))["accepted"]


def test_calldata_equals_every_call_recorded_on_the_real_venue(shared_data, tmp_path):
    recorded = json.loads((shared_data / "module-vectors.json").read_text())
    addresses, vectors = recorded["addresses"], recorded["vectors"]
    atomic = json.loads((shared_data / "modules-abi.json").read_text())["abi"]["AtomicSigningExecutor"]
    (tmp_path / "atomic.json").write_text(json.dumps(atomic))
    (tmp_path / "contracts.toml").write_text(
        f'[contracts.atomic]\naddress = "{addresses["atomic"]}"\nabi = "atomic.json"\n'
        'functions = ["atomicVerifyAndMatch"]'
    )
    settings = ExecutorSettings(
        _env_file=None,
        rpc_url="http://127.0.0.1:1",
        chain_id=recorded["chain_id"],
        matching_address=recorded["matching"],
        action_modules=[address for name, address in addresses.items() if name.endswith("_module")],
        contracts_file=tmp_path / "contracts.toml",
    )
    adapters = Adapters(settings, build_profile(settings.chain_id, local=True))
    for vector in vectors:
        if vector["to"] == recorded["matching"]:
            request = ActionRequest(
                **{name: vector[name] for name in ("actions", "signatures", "action_data")}
            )
        else:
            request = CallRequest(id="atomic", to=vector["to"], data=vector["calldata"])
        new, policy_error = adapters.prepare_settlement(request)
        assert (new.call.to, to_hex(new.call.data), policy_error) == (vector["to"], vector["calldata"], None)
        if isinstance(request, ActionRequest):
            is_single_use = {limit.capacity for limit in new.call.limits} == {1}
            assert is_single_use == bool(vector["replay_reverts_with"])
        if replay := vector["replay_reverts_with"]:
            assert str(adapters.decoder.decode_revert(from_hex(replay["data"]))) == replay["error"]
        for log in vector["logs"]:
            if log["emitter"].endswith("_module"):
                assert adapters.decoder.decode_log(log)["name"] == log["event"].partition("(")[0]
    assert len(vectors) == 12
