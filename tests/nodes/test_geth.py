"""The executor on a real geth, with no proxy. Its pool, limits and fee rules cause the faults."""

import asyncio
from dataclasses import replace

import pytest

from surefill.devnet import Devnet, deploy_venue
from surefill.devnet.binaries import wait_for_url
from surefill.devnet.child import run_child
from surefill.devnet.geth import Geth, find_geth
from surefill.node import NodeError
from surefill_executor.domain.send_errors import (
    SendAction,
    classify_send_error,
    parse_fee_cap_wei,
    parse_min_tip_wei,
)
from tests.chaos import runner
from tests.chaos.profile import PROFILES
from tests.commands.deployment import poll_until, run_surefill
from tests.nodes.caller import assert_settles_in
from tests.nodes.installed import require_program
from tests.support.chain import FINALITY_BLOCKS, GWEI, Chain, derive_address
from tests.support.service import SUREFILL
from tests.support.trades import Trade
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]  # The first test may build geth.


@pytest.fixture(autouse=True)
def geth_binary():
    require_program("go", "builds geth")
    find_geth()


def with_geth_args(*args):
    return pytest.mark.parametrize("args", [args], ids=[""])


@pytest.fixture
def args():
    return ()


@pytest.fixture
def geth(args):
    with Geth(args=args) as geth:
        yield geth


@pytest.fixture
def net(geth):
    return deploy_venue(geth.start())


@pytest.fixture
async def executor(cluster):
    """An executor with DEVELOPMENT_NODE off, so that it applies the rules of a public chain."""
    executor = await cluster.add_executor(
        DEVELOPMENT_NODE=False, CONFIRMATIONS=1, RESEND_AFTER_S=1, UNCERTAIN_AFTER_S=3
    )
    await wait_until(executor.has_read_history)
    yield executor
    assert "Traceback" not in cluster.services[0].log


def list_pooled(net):
    """Return the executor's transactions in geth's pool."""
    content = net.rpc("txpool_contentFrom", derive_address(net.executor_keys[0]))
    return [*content["pending"].values(), *content["queued"].values()]


async def submit_trades(executor, net, count=1):
    trades = [Trade.create_signed(net) for _ in range(count)]
    await executor.submit(*(trade.body for trade in trades))
    return trades


async def assert_settle_once(executor, trades):
    records = [await executor.wait_for_state(trade.id, "success") for trade in trades]
    assert [trade.count_fills() for trade in trades] == [1] * len(trades)
    return records


@pytest.mark.send_modes
async def test_success_rejection_revert_cancel_reorg_and_finality(executor, net):
    await assert_settle_once(executor, await submit_trades(executor, net, 40))
    assert (await executor.execute(Trade.create_signed(net, amount=1).body))["revert"][
        "name"
    ] == "TM_FillLimitCrossed"

    with net.stalled():
        [cancelled] = await submit_trades(executor, net)
        await wait_until(lambda: list_pooled(net))
        await executor.cancel(cancelled.id)
        await wait_until(lambda: list_pooled(net)[0]["to"] == list_pooled(net)[0]["from"])
    await executor.wait_for_state(cancelled.id, "dropped")

    with net.stalled():
        await executor.submit((unfunded := Trade.create_signed(net, buyer=2)).body)
        await wait_until(lambda: list_pooled(net))
        net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    assert (await executor.wait_for_state(unfunded.id, "reverted"))["revert"][
        "name"
    ] == "TM_InsufficientBalance"

    [first] = await assert_settle_once(executor, [moved := (await submit_trades(executor, net))[0]])
    with net.stalled():
        net.producer.reorg(Chain(net).head - int(first["block_number"]) + 1)
        await executor.wait_for_state(moved.id, "pending")
    [second] = await assert_settle_once(executor, [moved])
    assert (second["tx_hash"], second["block_hash"] != first["block_hash"]) == (first["tx_hash"], True)
    for _ in range(FINALITY_BLOCKS):
        net.mine()
    await executor.wait_for_state(moved.id, "success", final=True)
    assert (cancelled.count_fills(), unfunded.count_fills()) == (0, 0)


@with_geth_args("--txpool.pricelimit=2000000000", "--txpool.nolocals")
def test_each_geth_error_maps_to_the_expected_action(geth):
    net = geth.start()
    chain, key = Chain(net), net.executor_keys[0]

    def get_send_error(nonce, key=key, **terms):
        with pytest.raises(NodeError) as error:
            chain.send(chain.sign(key, nonce, **terms))
        return str(error.value)

    with net.stalled():
        chain.send(chain.sign(key, 0))
        net.mine()
        chain.send(chain.sign(key, 1, fee=100 * GWEI))
        low_tip, over_cap = get_send_error(2, fee=GWEI), get_send_error(2, gas=10**7)
        expected = {
            get_send_error(0, fee=300 * GWEI): SendAction.WATCH,
            get_send_error(1, fee=100 * GWEI): SendAction.KNOWN,
            get_send_error(1, fee=110 * GWEI - 1): SendAction.REPRICE,
            low_tip: SendAction.RAISE_TIP,
            get_send_error(0, key="0x" + "11" * 32): SendAction.FUND,
            over_cap: SendAction.CANCEL,
            get_send_error(2, gas=20_000): SendAction.CANCEL,
            get_send_error(2, gas=30_000, data=b"\1" * 400): SendAction.CANCEL,
            get_send_error(2, gas=2**24 + 1, fee=3 * GWEI): SendAction.CANCEL,
            get_send_error(2, gas=2 * 10**6, data=bytes(128 * 1024)): SendAction.CANCEL,
        }
        chain.send(chain.sign(key, 1, fee=110 * GWEI))  # The bump that the proxy and the model chain require.
    assert {text: classify_send_error(text) for text in expected} == expected
    assert (parse_min_tip_wei(low_tip), parse_fee_cap_wei(over_cap)) == (2 * GWEI, 10**18)


@with_geth_args("--txpool.pricebump=25")
async def test_a_skipped_transaction_is_replaced_with_the_pools_required_bump(executor, net):
    with net.stalled():
        trades = await submit_trades(executor, net)
        [first] = await wait_until(lambda: list_pooled(net))

        async def list_replacements():
            net.producer.mine([])
            await asyncio.sleep(0.5)
            return [item for item in list_pooled(net) if item["hash"] != first["hash"]]

        await wait_until(list_replacements)
    [record] = await assert_settle_once(executor, trades)
    assert record["tx_hash"] != first["hash"]


@with_geth_args(
    "--txpool.globalslots=2", "--txpool.globalqueue=1", "--txpool.accountslots=1", "--txpool.nolocals"
)
async def test_evicted_and_pool_full_transactions_are_resent(executor, net):
    with net.stalled():
        trades = await submit_trades(executor, net)
        await wait_until(lambda: list_pooled(net))
        for key in net.executor_keys[1:]:
            net.node.send_transaction(key, derive_address(key), b"", tip_wei=60 * GWEI)
        await wait_until(lambda: not list_pooled(net))
        trades += await submit_trades(executor, net, 6)
        await executor.wait_for_state(trades[1].id, "pending")
    await assert_settle_once(executor, trades)


@pytest.mark.parametrize(
    "args",
    [
        ("--txpool.pricelimit=25000000000", "--miner.gasprice=25000000000", "--txpool.nolocals"),
        ("--miner.gasprice=2000000000",),
    ],
    ids=["the pool says so", "the miner is silent"],
)
async def test_a_minimum_tip_absent_from_fee_history_is_discovered(executor, net):
    for _ in range(25):
        net.producer.mine([])
    await assert_settle_once(executor, await submit_trades(executor, net, 3))


@pytest.mark.send_modes("batched")
@with_geth_args("--rpc.txfeecap=0.05", "--miner.gasprice=5000000000", "--txpool.pricelimit=5000000000")
async def test_batches_stay_under_the_nodes_fee_cap(executor, net):
    await assert_settle_once(executor, await submit_trades(executor, net, 60))


@pytest.mark.send_modes
@with_geth_args("--rpc.gascap=3500000", "--rpc.batch-request-limit=5")
async def test_simulations_stay_under_the_nodes_gas_cap_and_batch_limit(executor, net):
    await assert_settle_once(executor, await submit_trades(executor, net, 60))


@with_geth_args("--txpool.nolocals")
async def test_over_websocket_a_restart_that_empties_the_pool_loses_nothing(cluster, geth, net):
    executor = await cluster.add_executor(
        RPC_URL=net.rpc_url.replace("http", "ws"), CONFIRMATIONS=1, RESEND_AFTER_S=1
    )
    trades = await submit_trades(executor, net)
    await assert_settle_once(executor, trades)
    with net.stalled():
        trades += await submit_trades(executor, net, 3)
        await wait_until(lambda: len(list_pooled(net)) == 3)
        geth.stop()
        trades += await submit_trades(executor, net, 3)
        await asyncio.to_thread(geth.start)
    await assert_settle_once(executor, trades)


def test_the_demo_runs_on_geth(tmp_path):
    result = run_surefill("demo", "--node=geth", cwd=tmp_path)
    assert result.code == 0 and "They agree" in result.out, result


async def test_the_books_equal_the_chain_after_a_chaos_run(tmp_path):
    audit, fault_counts = await runner.run_chaos(
        replace(PROFILES["geth"], settlements=80, kills=4, seed=1), tmp_path
    )
    assert not audit.violations
    assert audit.events["success"] and fault_counts["reorgs"]


def test_a_geth_devnet_runs_an_executor_without_extra_settings_and_rejects_deploy_venue(tmp_path):
    directory = tmp_path / "devnet"
    with run_child([SUREFILL, "devnet", "--node=geth", "--port=0"], cwd=tmp_path) as process:
        poll_until((directory / "devnet.json").exists)
        net = Devnet.load(directory / "devnet.json")
        assert_settles_in(directory)
        # It has no unlocked faucet account, so it could be a real chain.
        result = run_surefill("deploy-venue", "--rpc-url", net.rpc_url, "--dir=other", cwd=tmp_path)
        assert result.code == 1 and "not a development node" in result.err, result
    assert process.returncode == 0 and not (tmp_path / "other").exists()


def test_deploy_venue_works_on_geth_in_its_own_development_mode(tmp_path):
    command = [find_geth(), "--dev", "--http", "--http.addr=127.0.0.1", "--http.port=0", "--ipcdisable"]
    with (log := tmp_path / "log").open("wb") as output, run_child(command, env={}, stderr=output) as process:
        url = wait_for_url("geth", process, log, r"HTTP server started +endpoint=(\S+) auth=false")
        result = run_surefill("deploy-venue", "--rpc-url", url, cwd=tmp_path)
        assert result.code == 0, result
        assert_settles_in(tmp_path / "devnet")
