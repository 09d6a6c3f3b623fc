"""A blocked call blocks no other call, and can still be cancelled or expire."""

import pytest

from surefill_infra.evm.values import ONE
from tests.support.chain import GWEI
from tests.support.probe_contracts import SETTINGS
from tests.support.waiting import wait_until


async def wait_for_alert(executor, name, *, is_active=True):
    async def has_expected_status():
        return (name in await executor.get_alerts()) == is_active

    await wait_until(has_expected_status)


def fetch_chain_time(probes):
    return int(probes.net.rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16)


@pytest.mark.send_modes
async def test_an_unaffordable_call_blocks_no_other_call(probes):
    executor = await probes.start_executor()
    probes.net.rpc("anvil_setBalance", probes.keys[0], hex(ONE // 500))
    expiry = fetch_chain_time(probes) + 1000
    cancelled = probes.build_request("sensitive", "vote", gas=15_000_000)
    expiring = probes.build_request("pool", "deposit", 1, value=str(ONE), expiry=expiry)
    cheap = probes.build_request("sensitive", "vote")
    await executor.submit(cancelled, expiring, cheap)
    await executor.wait_for_state(cheap["id"], "success")
    await wait_for_alert(executor, "empty_wallet")

    await executor.cancel(cancelled["id"])
    probes.net.rpc("evm_mine", expiry + 1)
    await executor.wait_for_state(expiring["id"], "rejected", reason="deadline")
    await wait_for_alert(executor, "empty_wallet", is_active=False)


@pytest.mark.slow
async def test_20000_calls_that_wait_for_ether_do_not_starve_a_payout(probes):
    executor = await probes.start_executor()
    for _ in range(20):
        await executor.submit(
            *(probes.build_request("pool", "deposit", 1, value=str(10**5 * ONE)) for _ in range(1000))
        )
    for _ in range(3):
        await executor.submit(payout := probes.build_request("sensitive", "vote"))
        await executor.wait_for_state(payout["id"], "success")


async def test_an_idle_key_refreshes_its_state_and_expires_what_it_cannot_sign(probes):
    executor, key = await probes.start_executor(), probes.keys[0]
    probes.net.rpc("anvil_setBalance", key, hex(16))
    probes.chain.mine()
    expiry = fetch_chain_time(probes) + 1000
    await executor.submit(request := probes.build_request("pool", "deposit", 1, value="1", expiry=expiry))
    await wait_for_alert(executor, "empty_wallet")
    probes.net.rpc("evm_mine", expiry + 1)
    await executor.wait_for_state(request["id"], "rejected", reason="deadline")

    probes.net.rpc("anvil_setBalance", key, hex(100 * ONE))
    await wait_for_alert(executor, "empty_wallet", is_active=False)
    assert (await executor.get_status())["keys"][0]["balance_wei"] == str(100 * ONE)


@pytest.mark.send_modes
async def test_repricing_stays_within_the_gas_budget(probes):
    budget_wei = ONE // 100
    executor = await probes.start_executor(
        contract_settings={"sensitive": f'max_gas_wei_per_hour = "{budget_wei}"'}
    )
    requests = [probes.build_request("sensitive", "vote") for _ in range(4)]
    for request in requests:
        await probes.submit_to_pool(request)
    async with probes.chain.mine_in_background(base_fee=200 * GWEI):
        await wait_for_alert(executor, "gas_budget")
    assert {(await executor.get_settlement(request["id"]))["state"] for request in requests} == {"pending"}
    async with probes.chain.mine_in_background(base_fee=GWEI // 100):
        records = [await executor.wait_for_state(request["id"], "success") for request in requests]
    assert sum(int(record["fee_wei"]) for record in records) <= budget_wei

    await probes.submit_to_pool(blocking := probes.build_request("sensitive", "vote"))
    await probes.submit_to_pool(unbudgeted := probes.build_request("pool", "deposit", 1))
    async with probes.chain.mine_in_background(base_fee=200 * GWEI):
        await executor.wait_for_state(unbudgeted["id"], "success")
        await executor.wait_for_state(blocking["id"], "dropped", "rejected", reason="gas_budget")


async def test_calls_that_a_gas_budget_stops_do_not_keep_the_reserved_nonces(probes):
    executor = await probes.start_executor(
        contract_settings={"sensitive": f'max_gas_wei_per_hour = "{ONE // 50}"'}
    )
    probes.chain.pause_automine()
    budgeted = [probes.build_request("sensitive", "vote") for _ in range(16)]
    await executor.submit(*budgeted)
    await wait_until(lambda: all(map(probes.find_sent, budgeted)))
    await executor.submit(unbudgeted := probes.build_request("pool", "deposit", 1))
    async with probes.chain.mine_in_background(base_fee=200 * GWEI):
        await executor.wait_for_state(unbudgeted["id"], "success")


async def test_an_unaffordable_call_neither_takes_shared_funds_nor_gets_its_dependant_rejected(probes):
    executor, key = await probes.start_executor(), probes.keys[0]
    probes.transact("pool", "setBalance", 10)
    probes.net.rpc("anvil_setBalance", key, hex(ONE // 500))
    expensive = probes.build_request("pool", "spend", 10, gas=15_000_000)
    cheap = probes.build_request("pool", "spend", 10)
    await executor.submit(expensive, cheap)
    await executor.wait_for_state(cheap["id"], "success")
    await executor.cancel(expensive["id"])

    supplier = probes.build_request("pool", "deposit", 5, value=str(ONE))
    await executor.submit(supplier, dependant := probes.build_request("pool", "spend", 5))
    await probes.wait_for_simulations(dependant, 8)
    probes.net.rpc("anvil_setBalance", key, hex(10 * ONE))
    assert await probes.count_outcomes([supplier, dependant]) == {"success": 2}


async def test_a_call_is_simulated_again_when_a_gas_budget_rejects_the_call_before_it(probes):
    executor = await probes.start_executor(
        contract_settings={"pool": SETTINGS["pool"] + f'\nmax_gas_wei_per_hour = "{ONE // 500}"'}
    )
    supplier = probes.build_request("pool", "deposit", 5, gas=15_000_000)
    await executor.submit(supplier, dependant := probes.build_request("pool", "spend", 5))
    assert await probes.count_outcomes([supplier, dependant]) == {"rejected": 2}
