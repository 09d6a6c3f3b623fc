"""A model of the venue, with a dictionary as its state. Like the real one, it has no replay guard."""

from collections import Counter, namedtuple
from functools import lru_cache

from surefill_contracts.abi import compute_selector
from surefill_contracts.derive import calldata as views
from surefill_contracts.derive import eip712
from surefill_contracts.derive.decoding import ORDER_MATCHED_TOPIC
from surefill_contracts.derive.match import TradeData
from surefill_infra.evm import words
from surefill_infra.evm.values import ONE, to_hex

CHAIN_ID = 8453
MATCHING, MODULE, BASE, QUOTE = (to_hex(bytes([byte]) * 20) for byte in (0xA1, 0xA2, 0xA4, 0))
SEPARATOR = eip712.domain_separator(CHAIN_ID, MATCHING)
FEE_ACCOUNT = 1
GAS_PER_FILL = 200_000

Order = namedtuple("Order", "account nonce expiry owner signer terms")
Fill = namedtuple("Fill", "amount price fee")
CallResult = namedtuple("CallResult", "gas changes logs data", defaults=(b"",))
"""The result of a call. `changes` is to be added to the state, and is empty if the call did nothing."""


class Revert(Exception):
    """A revert with the error `name`, or out of gas if `name` is None."""

    def __init__(self, name=None):
        self.data = compute_selector(f"{name}()") if name else b""


def get_balance_key(account, asset):
    return "balance", account, asset


def execute_match(state, data, timestamp):
    """Execute a match, with all signatures assumed valid. `state` maps a view's calldata to its result."""
    (taker, *makers), fills, taker_fee = _decode_match(data)
    changes, logs = Counter(), []

    def get_updated(key):
        return state.get(key, 0) + changes[key]

    def transfer_asset(asset, source, target, amount):
        if get_updated(get_balance_key(source, asset)) < amount:
            raise Revert("TM_InsufficientBalance")
        changes[get_balance_key(source, asset)] -= amount
        changes[get_balance_key(target, asset)] += amount

    amounts = [fill.amount for fill in fills]
    for order, amount in zip((taker, *makers), (sum(amounts), *amounts), strict=True):
        if timestamp > order.expiry:
            raise Revert("OV_ActionExpired")
        if order.signer != order.owner and timestamp > get_updated(
            views.encode_session_keys(order.signer, order.owner)
        ):
            raise Revert("OV_SignerNotOwnerOrSessionKeyExpired")
        changes[filled := views.encode_filled(order.owner, order.nonce)] += amount
        if get_updated(filled) > order.terms.desired_amount:
            raise Revert("TM_FillLimitCrossed")
    for maker, fill in zip(makers, fills, strict=True):
        buyer, seller = (taker, maker) if taker.terms.is_bid else (maker, taker)
        assert buyer.terms.is_bid and not seller.terms.is_bid
        assert seller.terms.limit_price <= fill.price <= buyer.terms.limit_price
        cost = fill.price * fill.amount // ONE
        transfer_asset(BASE, seller.account, buyer.account, fill.amount)
        transfer_asset(QUOTE, buyer.account, seller.account, cost)
        transfer_asset(QUOTE, maker.account, FEE_ACCOUNT, fill.fee)
        fields = int(BASE, 16), taker.account, maker.account, taker.terms.is_bid, cost, fill.amount
        logs.append(build_log(MODULE, [ORDER_MATCHED_TOPIC], b"".join(map(words.encode_uint, fields))))
    transfer_asset(QUOTE, taker.account, FEE_ACCOUNT, taker_fee)
    return CallResult(GAS_PER_FILL * len(fills), changes, logs)


def build_log(address, topics, data):
    return {"address": address, "topics": topics, "data": to_hex(data)}


@lru_cache(maxsize=256)
def _decode_match(calldata):
    """Decode by hand, since eth-abi would take a fifth of a run's time."""
    data = calldata[4:]

    def read_word(position):
        return int.from_bytes(data[position : position + 32])

    def decode_order(position):
        owner, signer = (
            to_hex(data[position + offset + 12 : position + offset + 32]) for offset in (160, 192)
        )
        terms = TradeData.decode(data[position + read_word(position + 96) + 32 :])
        return Order(
            read_word(position), read_word(position + 32), read_word(position + 128), owner, signer, terms
        )

    actions, order_data = read_word(0) + 32, read_word(64) + 64
    first_fill = order_data + read_word(order_data + 64) + 32
    orders = [
        decode_order(actions + read_word(actions + 32 * index)) for index in range(read_word(actions - 32))
    ]
    starts = range(first_fill, first_fill + 128 * read_word(first_fill - 32), 128)
    return (
        orders,
        [
            Fill(read_word(position + 32), read_word(position + 64), read_word(position + 96))
            for position in starts
        ],
        read_word(order_data + 32),
    )
