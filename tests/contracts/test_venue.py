import pytest

from surefill.devnet.venue import FEE_SUBACCOUNT, Trader
from surefill.node import NodeError
from surefill_contracts import batcher, lens
from surefill_contracts.abi import compute_selector
from surefill_contracts.compiled import load_artifact
from surefill_contracts.decoder import Decoder
from surefill_contracts.derive import calldata, eip712, interface
from surefill_contracts.derive.decoding import decode_order_matches
from surefill_contracts.derive.match import Action
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, from_hex, keccak, to_hex
from tests.contracts.chain import (
    PRICE,
    build_partial_match,
    fetch_error_name,
    fetch_filled,
    get_sender,
    send_transaction,
    sign_order,
)

OTHER_KEY = Key(b"\5" * 32)


def settle_match(net, match):
    receipt = send_transaction(net, net.matching, match.calldata())
    assert receipt["status"] == "0x1"
    return receipt


def fetch_match_error(net, match):
    return fetch_error_name(net, net.matching, match.calldata())


def fetch_balances(net, *subaccounts):
    return [net.balance(subaccount, asset) for subaccount in subaccounts for asset in ("base", "quote")]


@pytest.mark.parametrize(("price", "quote"), [(3 * ONE // 2, 4), (-3 * ONE // 2, -4)])
def test_each_fills_quote_is_truncated_toward_zero_and_fees_go_to_the_venue(net, price, quote):
    makers = [sign_order(net, index, False, price=price, worst_fee=ONE) for index in (1, 2)]
    match = net.match(sign_order(net, 0, True, worst_fee=ONE), makers, 3, taker_fee=5, maker_fee=2)
    before = fetch_balances(net, FEE_SUBACCOUNT, 2, 3, 4)
    receipt = settle_match(net, match)
    change = [
        new - old for new, old in zip(fetch_balances(net, FEE_SUBACCOUNT, 2, 3, 4), before, strict=True)
    ]
    assert change == [0, 9, 6, -2 * quote - 5, -3, quote - 2, -3, quote - 2]
    events = decode_order_matches(receipt["logs"], net.trade_module)
    assert [(event.maker, event.quote_amount, event.base_amount) for event in events] == [
        (3, quote, 3),
        (4, quote, 3),
    ]


def test_a_partial_fill_sent_twice_settles_twice_until_the_order_is_full(net):
    match = build_partial_match(net, amount=2 * ONE)
    settle_match(net, match)
    settle_match(net, match)
    assert fetch_filled(net) == 4 * ONE
    assert fetch_match_error(net, match) == "TM_FillLimitCrossed"


def test_the_fee_limit_is_per_unit(net):
    taker, maker = sign_order(net, 0, True, worst_fee=10), sign_order(net, 1, False, worst_fee=10)
    for side in ("taker_fee", "maker_fee"):
        assert fetch_match_error(net, net.match(taker, [maker], 2 * ONE, **{side: 21})) is None
        assert fetch_match_error(net, net.match(taker, [maker], 2 * ONE, **{side: 22})) == "TM_FeeTooHigh"


@pytest.mark.parametrize(
    ("taker", "maker", "fill", "error"),
    [
        ({"expiry": 1}, {}, {}, "OV_ActionExpired"),
        ({}, {"session_key": OTHER_KEY}, {}, "OV_SignerNotOwnerOrSessionKeyExpired"),
        ({}, {}, {"price": PRICE + 1}, "TM_PriceTooHigh"),
        ({}, {}, {"price": PRICE - 1}, "TM_PriceTooLow"),
        ({}, {"is_bid": True}, {}, "TM_IsBidMismatch"),
        ({}, {"asset": OTHER_KEY.address}, {}, "TM_AssetMismatch"),
        ({}, {"sub_id": 1}, {}, "TM_AssetSubIdMismatch"),
        ({"recipient_id": 3}, {}, {}, "TM_InvalidRecipientId"),
        ({}, {"amount": ONE - 1}, {}, "TM_FillLimitCrossed"),
        ({"amount": -1}, {}, {}, "SafeCastOverflowedIntToUint"),
    ],
)
def test_a_fill_outside_the_signed_terms_reverts(net, taker, maker, fill, error):
    orders = sign_order(net, 0, True, **taker), [sign_order(net, 1, **{"is_bid": False} | maker)]
    assert fetch_match_error(net, net.match(*orders, ONE, **fill)) == error


def test_a_match_with_invalid_signatures_or_accounts_reverts(net):
    match = build_partial_match(net)
    assert (
        fetch_match_error(net, match.model_copy(update={"signatures": match.signatures[::-1]}))
        == "OV_InvalidSignature"
    )
    assert (
        fetch_match_error(net, match.model_copy(update={"signatures": match.signatures[:1]}))
        == "M_ArrayLengthMismatch"
    )
    other_account = match.order_data.model_copy(update={"taker_account": 4})
    assert (
        fetch_match_error(net, match.model_copy(update={"order_data": other_account}))
        == "TM_SignedAccountMismatch"
    )
    impostor = Trader(net.traders[0].key, net.traders[0].address, 4)
    stolen = net.sign_order(impostor, nonce=1, price=PRICE, amount=ONE, is_bid=True)
    assert (
        fetch_match_error(net, net.match(stolen, [sign_order(net, 1, False)], ONE)) == "OV_InvalidActionOwner"
    )


def test_only_trade_executors_match_and_only_the_owner_appoints_them(net):
    net.set_trade_executor(get_sender(net), False)
    assert fetch_match_error(net, build_partial_match(net)) == "M_OnlyTradeExecutor"
    assert (
        fetch_error_name(net, net.matching, calldata.encode_set_trade_executor(get_sender(net), True))
        == "OwnableUnauthorizedAccount"
    )


def test_a_nonce_is_bound_to_its_first_terms(net):
    settle_match(net, build_partial_match(net))
    larger = sign_order(net, 0, True, amount=6 * ONE)
    assert fetch_match_error(net, net.match(larger, [sign_order(net, 1, False)], ONE)) == "TM_InvalidNonce"


@pytest.mark.parametrize(("subaccount", "asset", "needed"), [(2, "quote", PRICE), (3, "base", ONE)])
def test_an_insufficient_balance_reverts(net, subaccount, asset, needed):
    net.set_balance(subaccount, asset, needed - 1)
    assert fetch_match_error(net, build_partial_match(net)) == "TM_InsufficientBalance"
    net.set_balance(subaccount, asset, needed)
    settle_match(net, build_partial_match(net))
    assert net.balance(subaccount, asset) == 0


def test_a_session_key_signs_until_it_is_revoked(net):
    match = net.match(sign_order(net, 0, True, session_key=OTHER_KEY), [sign_order(net, 1, False)], ONE)
    net.register_session_key(OTHER_KEY.address, net.traders[0].address)
    assert fetch_match_error(net, match) is None
    revoke = (
        compute_selector("setSessionKey(address,uint256)")
        + bytes(12)
        + from_hex(OTHER_KEY.address)
        + bytes(32)
    )
    net.transact(net.matching, revoke, key=net.traders[0].key)
    assert fetch_match_error(net, match) == "OV_SignerNotOwnerOrSessionKeyExpired"


def test_a_wallet_trades_by_erc_1271(net):
    wallet = net.create_wallet(net.traders[0])
    terms = {"nonce": 1, "price": PRICE, "amount": ONE, "is_bid": True}
    forged = net.sign_order(Trader(net.traders[2].key, wallet.address, wallet.subaccount_id), **terms)
    assert (
        fetch_match_error(net, net.match(forged, [sign_order(net, 1, False)], ONE)) == "OV_InvalidSignature"
    )
    settle_match(net, net.match(net.sign_order(wallet, **terms), [sign_order(net, 1, False)], ONE))
    assert net.filled(wallet.address, 1) == ONE


def test_burn_gas_is_added_to_each_fill(net):
    plain = int(settle_match(net, build_partial_match(net, 1))["gasUsed"], 16)
    net.set_burn(400_000)
    assert int(settle_match(net, build_partial_match(net, 2))["gasUsed"], 16) - plain == pytest.approx(
        400_000, abs=1_000
    )


def read_through_lens(net, reads, **fields):
    return lens.decode_words(
        from_hex(net.rpc("eth_call", {"data": to_hex(lens.encode_reads(reads)), **fields}, "latest"))
    )


def test_lens_reads_succeed_or_fail_independently(net):
    match, owner = build_partial_match(net), net.traders[0].address
    settle_match(net, match)
    net.register_session_key(OTHER_KEY.address, owner, 77)
    net.rpc("anvil_setCode", OTHER_KEY.address, "0xfe")
    expected = {
        (net.trade_module, calldata.encode_filled(owner, 1)): ONE,
        (OTHER_KEY.address, b"burns all its gas"): None,
        (net.trade_module, calldata.encode_seen_nonces(owner, 1)): int.from_bytes(
            keccak(match.actions[0].data)
        ),
        (net.matching, calldata.encode_filled(owner, 1)): None,
        (net.matching, calldata.encode_trade_executors(net.batcher)): 1,
        (owner, calldata.encode_domain_separator()): None,
        (net.matching, calldata.encode_allowed_modules(owner)): 0,
        (net.matching, calldata.encode_session_keys(OTHER_KEY.address, owner)): 77,
        (net.matching, calldata.encode_subaccount_owner(2)): int(owner, 16),
        (net.matching, calldata.encode_domain_separator()): int.from_bytes(
            eip712.domain_separator(31337, net.matching)
        ),
        (net.batcher, compute_selector("version()")): 2,
        (net.batcher, batcher.encode_senders(get_sender(net))): 1,
    }
    assert read_through_lens(net, list(expected)) == list(expected.values())


def test_the_lens_accepts_max_reads_and_fails_on_insufficient_gas(net):
    reads = [
        (net.trade_module, calldata.encode_filled(net.asset, 2**256 - 1 - n)) for n in range(lens.MAX_READS)
    ]
    assert read_through_lens(net, reads, gas=hex(10_000_000)) == [0] * lens.MAX_READS
    with pytest.raises(NodeError):
        read_through_lens(net, reads[:50], gas=hex(400_000))
    with pytest.raises(ValueError, match="500 reads"):
        lens.encode_reads(reads + reads[:1])


def test_a_second_trade_module_shares_the_balances_and_counts_its_own_fills(net):
    module, owner = net.add_trade_module(), net.traders[0].address
    before = net.balance(2, "base")
    settle_match(
        net,
        net.match(sign_order(net, 0, True, module=module), [sign_order(net, 1, False, module=module)], ONE),
    )
    assert (net.filled(owner, 1, module), net.filled(owner, 1), net.balance(2, "base") - before) == (
        ONE,
        0,
        ONE,
    )


def test_a_withdrawal_consumes_its_nonce(net):
    module, before = net.add_withdrawal_module(), net.balance(2, "quote")

    def encode_withdrawal(amount, nonce):
        body = net.withdrawal(net.traders[0], module, amount, nonce=nonce)
        action = tuple(value for _, value in Action(**body["actions"][0]))
        return load_artifact("Matching").encode_call(
            "verifyAndMatch", [action], [from_hex(body["signatures"][0])], b""
        )

    (log,) = send_transaction(net, net.matching, encode_withdrawal(5, 1))["logs"]
    assert Decoder([interface.ABI]).decode_log(log)["args"] == {"owner": net.traders[0].address, "nonce": "1"}
    assert before - net.balance(2, "quote") == 5
    assert fetch_error_name(net, net.matching, encode_withdrawal(5, 1)) == "BM_NonceAlreadyUsed"
    assert fetch_error_name(net, net.matching, encode_withdrawal(before, 2)) == "TM_InsufficientBalance"


def test_a_margined_market_delivers_nothing_and_needs_only_margin(net):
    asset = net.set_margined_market(open_interest_cap=3 * ONE)

    def build_margined_match(amount, price=PRICE):
        terms = {"asset": asset, "price": price, "nonce": price}
        return net.match(sign_order(net, 0, True, **terms), [sign_order(net, 1, False, **terms)], amount)

    assert fetch_match_error(net, build_margined_match(1)) == "DFXF_InvalidTradeIncrement"
    assert fetch_match_error(net, build_margined_match(4 * ONE)) == "BM_AssetCapExceeded"
    for subaccount in (2, 3):
        net.set_balance(subaccount, "base", 0)
        net.set_balance(subaccount, "quote", 10 * ONE - 1)
        assert fetch_match_error(net, build_margined_match(ONE)) == "SRM_PortfolioBelowMargin"
        net.set_balance(subaccount, "quote", 10 * ONE)
    settle_match(net, build_margined_match(ONE))
    assert [net.position(2, asset), net.position(3, asset), *fetch_balances(net, 2, 3)] == [
        ONE,
        -ONE,
        *[0, 10 * ONE] * 2,
    ]

    # The buyer pays 30 above the mark with 10 in cash. Its debt of 20 and margin of 20 need 0.8 of base.
    net.set_balance(2, "base", 8 * ONE // 10 - 1)
    assert fetch_match_error(net, build_margined_match(ONE, 130 * ONE)) == "SRM_PortfolioBelowMargin"
    net.set_balance(2, "base", 8 * ONE // 10)
    settle_match(net, build_margined_match(ONE, 130 * ONE))
    assert (net.balance(2, "quote"), net.balance(3, "quote")) == (0, 40 * ONE)


def build_match(net, asset, buyer, seller, price=PRICE):
    terms = {"asset": asset, "price": price, "nonce": hash((asset, buyer, price)) % 2**64}
    return net.match(sign_order(net, buyer, True, **terms), [sign_order(net, seller, False, **terms)], ONE)


def test_a_price_band_applies_to_both_kinds_of_market_and_skips_a_price_of_zero(net):
    for asset in (net.asset, net.set_margined_market()):
        net.set_price_band(asset, 97 * ONE, 103 * ONE)
        for price in (97 * ONE - 1, 103 * ONE + 1):
            assert fetch_match_error(net, build_match(net, asset, 0, 1, price)) == "FA_FillOutsideIndexBand"
        for price in (0, 97 * ONE, 103 * ONE):
            settle_match(net, build_match(net, asset, 0, 1, price))
        net.set_price_band(asset, 0, 0)
        settle_match(net, build_match(net, asset, 0, 1, 90 * ONE))


def test_a_stale_feed_fails_the_holders_of_its_asset_that_add_risk_in_any_market(net):
    future = net.set_margined_market()
    for _ in range(2):
        settle_match(net, build_match(net, future, 0, 1))
    net.set_feed_stale(future, True)
    for asset, buyer, seller in ((future, 2, 3), (net.asset, 0, 2), (net.asset, 2, 1)):
        assert fetch_match_error(net, build_match(net, asset, buyer, seller)) == "BLF_DataTooOld"
    settle_match(net, build_match(net, net.asset, 2, 3))
    settle_match(net, build_match(net, net.asset, 0, 2, price=0))  # The holder pays and delivers nothing.
    settle_match(net, build_match(net, future, 1, 0))  # Both holders reduce, at the mark price.
    net.set_feed_stale(future, False)
    settle_match(net, build_match(net, future, 2, 3))


def test_a_cap_fails_only_trades_that_raise_open_interest_and_masks_margin_errors(net):
    future = net.set_margined_market()
    settle_match(net, build_match(net, future, 0, 1))
    net.set_margined_market(open_interest_cap=0)
    for asset in ("base", "quote"):
        net.set_balance(net.traders[2].subaccount_id, asset, 0)
    assert fetch_match_error(net, build_match(net, future, 2, 3)) == "BM_AssetCapExceeded"
    assert fetch_match_error(net, build_match(net, future, 2, 0)) == "SRM_PortfolioBelowMargin"
    settle_match(net, build_match(net, future, 3, 0))
