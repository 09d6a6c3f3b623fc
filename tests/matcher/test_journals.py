"""After the executor loses its journal, the matcher posts its open reservations again under their ids."""

from dataclasses import replace

import pytest

from surefill_executor.interface.wire import POSITION_HEADER
from tests.matcher.test_unknown_outcomes import POST, list_posted_ids
from tests.support.chain import FINALITY_BLOCKS
from tests.support.proxy import apply_after_forwarding, drop_connection
from tests.support.service import OPERATOR_HEADERS
from tests.support.stores import SqliteStore
from tests.support.waiting import wait_until


async def remove_position_header(request, forward):
    headers = {name: value for name, value in request.headers.items() if name != POSITION_HEADER}
    return await forward(replace(request, headers=headers))


async def lose_journal(exchange, cluster, *, is_mined, **settings):
    exchange.chain.pause_automine()
    maker, taker = await exchange.place_pair()
    reservation = await exchange.wait_for_pooled_reservation()
    exchange.executor.kill()
    exchange.chain.mine() if is_mined else exchange.chain.rpc("anvil_dropAllTransactions")
    exchange.chain.rpc("evm_setAutomine", True)
    await exchange.executor.start(DATABASE_URL=cluster.create_store(), **settings)
    await exchange.wait_for_alert("journal_changed")
    return maker, taker, reservation


@pytest.mark.parametrize("is_mined", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_an_orphan_fills_once_under_its_id(exchange, cluster, is_mined):
    exchange.executor_proxy.on("", remove_position_header)
    maker, taker, orphan = await lose_journal(exchange, cluster, is_mined=is_mined)
    [trade] = await exchange.assert_matches_chain(maker, taker, trades=1)
    assert trade["settlement_id"] == orphan["settlement_id"] and await exchange.get_audit_kinds() == [
        "orphaned"
    ]
    assert trade["tx_hash"] == orphan["tx_hash"] or not is_mined
    exchange.chain.mine(FINALITY_BLOCKS)

    async def is_final():
        return (await exchange.get_trades())[0]["final"]

    await wait_until(is_final)


async def test_an_orphan_waits_for_the_lost_journals_key_and_a_receipt_overrides_a_write_off(
    exchange, cluster, net
):
    keys = net.executor_keys
    maker, taker, orphan = await lose_journal(exchange, cluster, is_mined=True, PRIVATE_KEY=keys[1])
    exchange.executor_proxy.requests.clear()
    other = await exchange.place_order(2, "buy", 100, 2)
    await exchange.wait_for_order(maker, filled=2, reserved=1)
    await exchange.wait_for_alert("reservation_orphaned")
    assert orphan["settlement_id"] not in list_posted_ids(exchange.executor_proxy)

    path, body = f"/v1/reservations/{orphan['settlement_id']}/release", {"reference": "not on the explorer"}
    assert (await exchange.matcher.post(path, body)).status == 401
    assert (await exchange.matcher.post(path, body, headers=OPERATOR_HEADERS)).status == 200
    await exchange.wait_for_order(maker, reserved=0, remaining=7, cancelled=1)
    await exchange.executor.start(PRIVATE_KEY=f"{keys[0]},{keys[1]}")
    await exchange.assert_matches_chain(maker, taker, other, trades=2)
    assert {"forced_release", "booked_late"} < set(await exchange.get_audit_kinds())
    assert orphan["settlement_id"] not in list_posted_ids(exchange.executor_proxy)


@pytest.mark.slow
async def test_a_restored_journal_is_trusted_for_transactions_that_it_contains(exchange):
    exchange.chain.pause_automine()
    maker, taker = await exchange.place_pair()
    await exchange.wait_for_pooled_reservation()
    store = SqliteStore(exchange.executor.settings["DATABASE_URL"])
    backup = store.back_up()
    with exchange.executor_proxy.on(POST, apply_after_forwarding(drop_connection())):
        later_order = await exchange.place_order(2, "buy", 100, 2)

        async def are_both_signed():
            return all(reservation["tx_hash"] for reservation in await exchange.get_reservations())

        await wait_until(are_both_signed)
        exchange.executor.kill()
    store.restore(backup)
    exchange.chain.mine()
    await exchange.executor.start()
    await exchange.wait_for_order(taker, filled=1)
    exchange.chain.mine(FINALITY_BLOCKS)
    async with exchange.chain.mine_in_background():  # The second may have been signed and not yet sent.
        await exchange.assert_matches_chain(maker, taker, later_order, trades=2)


@pytest.mark.parametrize("stores", [["executor"], ["executor", "matcher"]], ids=" and ".join)
async def test_held_settlements_are_reposted_unless_the_matcher_was_restored_too(exchange, stores):
    await exchange.executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    maker, taker = await exchange.place_pair()

    async def is_queued():
        return [reservation["state"] for reservation in await exchange.get_reservations()] == ["queued"]

    await wait_until(is_queued)
    services = [getattr(exchange, name) for name in stores]
    store_faults = [SqliteStore(service.settings["DATABASE_URL"]) for service in services]
    backups = [faults.back_up() for faults in store_faults]
    for service in services:
        await service.terminate()
    for service, faults, backup in zip(services, store_faults, backups, strict=True):
        faults.restore(backup)
        await service.start()
    await exchange.executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    if "matcher" in stores:
        await exchange.wait_for_order(maker, reserved=1, suspended=True)
        others = await exchange.place_order(2, "sell", 101, 1), await exchange.place_order(3, "buy", 101, 1)
        await exchange.wait_for_order(others[0], filled=1)
        assert exchange.fetch_filled_amount(maker) == 0
        forced = {"no_data_loss": True, "force": True}
        assert (await exchange.matcher.post("/v1/recover", forced, headers=OPERATOR_HEADERS)).status == 200
    await exchange.assert_matches_chain(maker, taker, trades=len(stores))
