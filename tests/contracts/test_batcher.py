from dataclasses import replace

import pytest

from surefill.deploy import build_batcher_code
from surefill.devnet.venue import Trader
from surefill_contracts import batcher
from surefill_contracts.abi import compute_selector
from surefill_contracts.batcher import Item, Result, Status, Version
from surefill_contracts.derive.match import VERIFY_AND_MATCH
from surefill_infra.evm import words
from surefill_infra.evm.values import ONE, to_hex
from tests.contracts.chain import (
    PRICE,
    build_item,
    build_partial_match,
    encode_settle,
    fetch_error_name,
    fetch_filled,
    get_sender,
    send_transaction,
    settle_batch,
    sign_order,
    simulate_batch,
)

OVERFILL = bytes.fromhex("fea8fa6f")
ANY = compute_selector("any()")
SUCCEED, FAIL = "0x00", "0x5f5ffd"
RETURN_5_WEI = "0x5f5f5f5f6005335ff16010575f5ffd005b00"  # With 2,300 gas, as `transfer` does.
LAST_GAS = "0x5b5a6032105f5700"  # Loops while more than 50 gas is left.
BURN_ALL = "0xfe"
REVERT_100_KB = "0x620186a05ffd"
RETURN_777 = "0x6103095f5260205ff3"


def build_call_and_revert_code(address):
    return f"0x5f5f5f5f5f73{address[2:]}5af15f5ffd"


def install_allowed_code(net, byte, code):
    """Set `code` at an address, allow the Batcher to call `ANY` on it, and return the address."""
    address = to_hex(bytes([byte]) * 20)
    net.rpc("anvil_setCode", address, code)
    net.transact(net.batcher, batcher.encode_set_allowed(address, ANY, True))
    return address


def build_plain_item(number, to, value=0, call=None):
    return Item(words.encode_uint(number), 200_000, ANY if call is None else call, to, value)


def build_reverted_result(error):
    return Result(Status.REVERTED, data=compute_selector(f"{error}()"))


def fetch_balance(net, address):
    return int(net.rpc("eth_getBalance", address, "latest"), 16)


def list_statuses(results):
    return [result.status for result in results]


def build_gas_burning_match(net, depth):
    """Return a match whose taker is a wallet that runs out of gas. The venue reports an invalid signature."""
    address, code = None, BURN_ALL
    for level in range(depth):
        address = to_hex(bytes([0xA0 + level]) * 20)
        net.rpc("anvil_setCode", address, code)
        code = build_call_and_revert_code(address)
    wallet = Trader(net.traders[0].key, address, net.create_subaccount(address))
    taker = net.sign_order(wallet, nonce=1, price=PRICE, amount=ONE, is_bid=True)
    return net.match(taker, [sign_order(net, 1, False)], ONE)


def test_a_revert_fails_alone_in_simulation_and_when_mined(net):
    items = [
        build_item(net, build_partial_match(net, 1)),
        build_item(net, build_partial_match(net, 2, 6 * ONE)),
        build_item(net, build_partial_match(net, 3)),
    ]
    expected = [Result(Status.SETTLED), Result(Status.REVERTED, data=OVERFILL), Result(Status.SETTLED)]
    assert [replace(result, gas_used=0) for result in simulate_batch(net, items)] == expected
    assert settle_batch(net, items) == expected
    assert [fetch_filled(net, nonce) for nonce in (1, 2, 3)] == [ONE, 0, ONE]


def test_a_replay_is_rejected_with_the_block_of_the_success(net):
    once = build_item(net, build_partial_match(net))
    assert list_statuses(settle_batch(net, [once, once])) == [Status.SETTLED] * 2
    (again,) = settle_batch(net, [once])
    query = {"address": net.batcher, "fromBlock": "0x0", "topics": [batcher.SETTLED_TOPIC, to_hex(once.key)]}
    (log,) = net.rpc("eth_getLogs", query)
    assert again == Result(Status.ALREADY_SETTLED, block_number=int(log["blockNumber"], 16))
    assert simulate_batch(net, [once]) == [again]
    assert net.call_uint(net.batcher, batcher.encode_settled_at(once.key)) == again.block_number
    assert fetch_filled(net) == ONE


def test_a_failed_item_can_be_retried(net):
    match = build_partial_match(net)
    net.set_balance(3, "base", 0)
    assert list_statuses(settle_batch(net, [build_item(net, match)])) == [Status.REVERTED]
    net.set_balance(3, "base", ONE)
    assert list_statuses(settle_batch(net, [build_item(net, match)])) == [Status.SETTLED]


def test_no_gas_limit_makes_a_valid_item_report_reverted(net):
    net.set_burn(50_000)
    items = [build_item(net, build_partial_match(net, gas), gas) for gas in range(0, 260_000, 5_000)]
    assert set(list_statuses(settle_batch(net, items))) == {Status.STARVED, Status.SETTLED}


@pytest.mark.parametrize("depth", [1, 16])
def test_a_gas_burning_item_is_starved_at_any_depth_and_fails_alone(net, depth):
    items = [
        build_item(net, build_gas_burning_match(net, depth), 2_000_000),
        build_item(net, build_partial_match(net)),
    ]
    assert (
        list_statuses(simulate_batch(net, items))
        == list_statuses(settle_batch(net, items))
        == [Status.STARVED, Status.SETTLED]
    )


def test_the_estimated_gas_settles_every_item_and_less_settles_none(net):
    calldata = encode_settle([build_item(net, build_partial_match(net, nonce)) for nonce in range(20)])
    transaction = {"from": get_sender(net), "to": net.batcher, "data": to_hex(calldata)}
    estimate = int(net.rpc("eth_estimateGas", transaction), 16)
    assert fetch_error_name(net, net.batcher, calldata, gas=hex(estimate * 97 // 100)) == "B_InsufficientGas"
    results = batcher.parse_results(
        send_transaction(net, net.batcher, calldata, estimate)["logs"], net.batcher
    )
    assert list_statuses(results.values()) == [Status.SETTLED] * 20


@pytest.mark.parametrize(
    ("count", "size", "gas"), [(1, 0, 0), (300, 0, 30_000), (1, 120_000, 5_000_000), (1, 120_000, 0)]
)
@pytest.mark.parametrize("venue", [BURN_ALL, "0x00"])
def test_the_computed_gas_suffices_for_any_item_behaviour(net, count, size, gas, venue):
    net.rpc("anvil_setCode", net.matching, venue)
    items = [
        Item(words.encode_uint(2**256 - 1 - n), gas, VERIFY_AND_MATCH + b"\1" * size, net.matching)
        for n in range(count)
    ]
    assert (
        list_statuses(settle_batch(net, items))
        == [Status.STARVED if venue == BURN_ALL else Status.SETTLED] * count
    )


def test_the_computed_gas_suffices_for_items_that_use_all_their_gas(net):
    net.rpc("anvil_setCode", net.matching, LAST_GAS)
    items = [
        Item(words.encode_uint(2**256 - 1 - n), 1_000, VERIFY_AND_MATCH, net.matching) for n in range(300)
    ]
    assert (
        list_statuses(settle_batch(net, items[:1]) + settle_batch(net, items[1:])) == [Status.SETTLED] * 300
    )


def test_revert_data_is_bounded(net):
    net.rpc("anvil_setCode", net.matching, REVERT_100_KB)
    items = [Item(words.encode_uint(n), 50_000, VERIFY_AND_MATCH, net.matching) for n in range(100)]
    assert settle_batch(net, items) == [Result(Status.REVERTED, data=bytes(512))] * 100


def test_a_simulation_short_of_gas_reports_the_rest_as_starved(net):
    items = [build_item(net, build_partial_match(net, nonce), 0) for nonce in range(40)]
    for gas in range(1_500_000, 5_000_000, 330_000):
        found = list_statuses(simulate_batch(net, items, gas))
        settled = found.count(Status.SETTLED)
        assert found == [Status.SETTLED] * settled + [Status.STARVED] * (40 - settled)
        assert 0 < settled < 40


def test_a_simulation_reserves_gas_to_return_long_results(net):
    net.rpc("anvil_setCode", net.matching, "0x6102005ffd")  # Reverts with 512 bytes.
    items = [Item(words.encode_uint(n), 0, VERIFY_AND_MATCH, net.matching) for n in range(700)]
    for gas in (3_000_000, 6_000_000, 9_000_000):
        assert set(list_statuses(simulate_batch(net, items, gas))) == {Status.REVERTED, Status.STARVED}


def test_the_simulated_gas_with_headroom_settles(net):
    net.set_burn(400_000)
    (result,) = simulate_batch(net, [build_item(net, build_partial_match(net), 0)])
    assert list_statuses(
        settle_batch(net, [build_item(net, build_partial_match(net), result.gas_used * 9 // 10)])
    ) == [Status.STARVED]
    assert list_statuses(
        settle_batch(net, [build_item(net, build_partial_match(net), result.gas_used * 11 // 10)])
    ) == [Status.SETTLED]


def test_a_batched_fill_costs_no_more_gas_than_a_direct_one(net):
    direct = int(send_transaction(net, net.matching, build_partial_match(net, 99).calldata())["gasUsed"], 16)
    calldata = encode_settle([build_item(net, build_partial_match(net, nonce)) for nonce in range(20)])
    assert int(send_transaction(net, net.batcher, calldata)["gasUsed"], 16) / 20 <= direct


def test_a_key_is_bound_to_its_contract_value_and_calldata(net):
    first, other = (
        build_plain_item(1, install_allowed_code(net, 0xB1, SUCCEED), 5),
        install_allowed_code(net, 0xB2, SUCCEED),
    )
    settle_batch(net, [first])
    (log,) = net.rpc("eth_getLogs", {"fromBlock": "0x0", "topics": [batcher.SETTLED_TOPIC]})
    block = int(log["blockNumber"], 16)
    for change in ({"to": other}, {"value": 6}, {"call": ANY + b"\0"}):
        changed = [replace(first, **change)]
        assert (
            simulate_batch(net, changed)
            == settle_batch(net, changed)
            == [Result(Status.KEY_TAKEN, block_number=block)]
        )
    net.transact(net.batcher, batcher.encode_set_allowed(first.to, ANY, False))
    assert settle_batch(net, [replace(first, gas=1)]) == [Result(Status.ALREADY_SETTLED, block_number=block)]
    assert (fetch_balance(net, first.to), fetch_balance(net, other)) == (5, 0)
    assert net.call_uint(net.batcher, batcher.encode_settled_call(first.key)) == batcher.compute_call_hash(
        first.to, 5, ANY
    )


def test_a_bad_item_fails_alone_and_bytes_after_the_batch_are_ignored(net):
    good, empty = install_allowed_code(net, 0xB1, SUCCEED), install_allowed_code(net, 0xB2, "0x")
    items = [
        build_plain_item(1, net.trade_module),
        build_plain_item(2, good, call=VERIFY_AND_MATCH),
        build_plain_item(3, empty),
        build_plain_item(4, good, call=ANY[:3]),
        build_plain_item(5, good, value=1),
        build_plain_item(6, good),
    ]
    errors = ("B_NotAllowed", "B_NotAllowed", "B_NoCode", "B_NoSelector", "B_InsufficientValue")
    assert settle_batch(net, items, value=0, suffix=b"\xff" * 37) == [
        *map(build_reverted_result, errors),
        Result(Status.SETTLED),
    ]
    assert [net.call_uint(net.batcher, batcher.encode_allowed(to, ANY)) for to in (good, net.matching)] == [
        1,
        0,
    ]


def test_unspent_value_is_refunded_to_the_sender(net):
    keeps, fails, returns = (
        install_allowed_code(net, 0xB1 + n, code) for n, code in enumerate((SUCCEED, FAIL, RETURN_5_WEI))
    )
    net.rpc("anvil_setBalance", net.batcher, hex(ONE))  # As SELFDESTRUCT can.
    items = [
        build_plain_item(1, keeps, 100),
        build_plain_item(2, fails, 200),
        build_plain_item(3, returns, 30),
    ]
    assert list_statuses(simulate_batch(net, items)) == [Status.SETTLED, Status.REVERTED, Status.SETTLED]
    before = fetch_balance(net, get_sender(net))
    receipt = send_transaction(net, net.batcher, encode_settle(items), value=1_000)
    fee = int(receipt["gasUsed"], 16) * int(receipt["effectiveGasPrice"], 16)
    assert before - fetch_balance(net, get_sender(net)) - fee == 125
    assert [fetch_balance(net, address) for address in (keeps, fails, returns, net.batcher)] == [
        100,
        0,
        25,
        ONE,
    ]
    assert settle_batch(net, [build_plain_item(4, keeps, 1)], value=0) == [
        build_reverted_result("B_InsufficientValue")
    ]
    assert fetch_error_name(net, net.batcher, b"", value="0x1") == "B_NoBatchRunning"


def test_the_computed_gas_suffices_for_items_with_value_to_many_contracts(net):
    items = [
        replace(build_plain_item(n, install_allowed_code(net, 0xB0 + n, LAST_GAS), ONE), gas=1_000)
        for n in range(6)
    ]
    assert (
        list_statuses(settle_batch(net, items[:1], 2 * ONE) + settle_batch(net, items[1:], 9 * ONE))
        == [Status.SETTLED] * 6
    )


def test_a_called_contract_cannot_reenter_even_if_it_is_a_sender(net):
    # Calls its caller with the calldata after the selector, and reverts with what that returned.
    forwarder = install_allowed_code(net, 0xB1, "0x3660045f375f5f365f5f335af13d5f5f3e3d5ffd")
    net.transact(net.batcher, encode_set_sender(forwarder, True))
    inner = [build_item(net, build_partial_match(net))]
    for calldata in (encode_settle(inner), batcher.encode_simulate(inner, Version.SECOND)):
        assert settle_batch(net, [build_plain_item(1, forwarder, call=ANY + calldata)]) == [
            build_reverted_result("B_Reentry")
        ]
    assert fetch_filled(net) == 0


def test_each_item_has_its_own_logs_and_cannot_forge_a_result(net):
    failing = build_item(net, build_partial_match(net, 2, 6 * ONE))
    forger = install_allowed_code(net, 0xB1, f"0x7f{failing.key.hex()}7f{batcher.SETTLED_TOPIC[2:]}5f5fa200")
    results = settle_batch(
        net, [build_item(net, build_partial_match(net)), failing, build_plain_item(1, forger)]
    )
    assert list_statuses(results) == [Status.SETTLED, Status.REVERTED, Status.SETTLED]
    assert [[log["address"] for log in result.logs] for result in results] == [
        [net.trade_module] * 3,
        [],
        [forger],
    ]


def test_a_simulation_reports_return_data(net):
    items = [
        build_plain_item(1, install_allowed_code(net, 0xB1, RETURN_777)),
        build_plain_item(2, install_allowed_code(net, 0xB2, SUCCEED)),
    ]
    assert [result.data for result in simulate_batch(net, items)] == [words.encode_uint(777), b""]


def encode_set_sender(address, allowed):
    return (
        compute_selector("setSender(address,bool)")
        + words.encode_address(address)
        + words.encode_uint(allowed)
    )


def test_only_senders_settle_and_only_the_owner_changes_the_lists(net):
    items, other_trader = [build_item(net, build_partial_match(net))], {"from": net.traders[0].address}
    for encode in (batcher.encode_settle, batcher.encode_simulate):
        assert (
            fetch_error_name(net, net.batcher, encode(items, Version.SECOND), **other_trader)
            == "B_OnlySender"
        )
    for change in (
        encode_set_sender(get_sender(net), False),
        batcher.encode_set_allowed(net.matching, ANY, True),
    ):
        assert fetch_error_name(net, net.batcher, change) == "OwnableUnauthorizedAccount"
        net.transact(net.batcher, change)
    assert fetch_error_name(net, net.batcher, encode_settle(items)) == "B_OnlySender"
    owner = {"from": to_hex(net.call_uint(net.batcher, compute_selector("owner()")).to_bytes(20))}
    assert (
        fetch_error_name(net, net.batcher, compute_selector("renounceOwnership()"), **owner)
        == "B_CannotRenounce"
    )
    itself = batcher.encode_set_allowed(net.batcher, compute_selector("acceptOwnership()"), True)
    assert fetch_error_name(net, net.batcher, itself, **owner) == "B_CannotCallItself"


@pytest.mark.parametrize("arbitrum", [False, True])
def test_a_new_batcher_settles_once_the_venue_lists_it(net, arbitrum):
    if arbitrum:
        net.rpc("anvil_setCode", to_hex((100).to_bytes(20)), RETURN_777)
    code = build_batcher_code(get_sender(net), [get_sender(net)], [(net.matching, VERIFY_AND_MATCH)])
    net = replace(net, batcher=net.transact(None, code)["contractAddress"].lower())
    items = [build_item(net, build_partial_match(net))]
    assert settle_batch(net, items) == [build_reverted_result("M_OnlyTradeExecutor")]
    net.set_trade_executor(net.batcher, True)
    assert list_statuses(settle_batch(net, items)) == [Status.SETTLED]
    assert (settle_batch(net, items)[0].block_number == 777) == arbitrum
