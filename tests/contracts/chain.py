"""Helpers that call the venue and the Batcher directly, without an executor."""

from surefill.node import NodeError
from surefill_contracts import batcher
from surefill_contracts.batcher import Version
from surefill_contracts.decoder import Decoder
from surefill_contracts.derive import interface
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, from_hex, keccak, to_hex

PRICE = 100 * ONE


def sign_order(net, index, is_bid, **terms):
    defaults = {"nonce": 1, "price": PRICE, "amount": 5 * ONE}
    return net.sign_order(net.traders[index], is_bid=is_bid, **defaults | terms)


def build_partial_match(net, nonce=1, amount=ONE, **options):
    """Return a partial fill between traders 0 and 1, so that a duplicate would be detected."""
    return net.match(
        sign_order(net, 0, True, nonce=nonce), [sign_order(net, 1, False, nonce=nonce)], amount, **options
    )


def fetch_filled(net, nonce=1):
    return net.filled(net.traders[0].address, nonce)


def get_sender(net):
    return Key(from_hex(net.executor_keys[0])).address


def call_contract(net, to, data, **fields):
    return from_hex(
        net.rpc("eth_call", {"from": get_sender(net), "to": to, "data": to_hex(data), **fields}, "latest")
    )


def fetch_error_name(net, to, data, **fields):
    """Return the name of the error that the call reverts with, or None."""
    try:
        call_contract(net, to, data, **fields)
    except NodeError as error:
        return Decoder([interface.ABI]).decode_revert(from_hex(error.data)).name
    return None


def send_transaction(net, to, data, gas=5_000_000, value=0):
    """Mine a transaction with a gas limit of `gas`, and return its receipt."""
    transaction = {
        "from": get_sender(net),
        "to": to,
        "data": to_hex(data),
        "gas": hex(gas),
        "value": hex(value),
    }
    tx_hash = net.rpc("eth_sendTransaction", transaction)
    net.rpc("evm_mine")
    return net.rpc("eth_getTransactionReceipt", tx_hash)


def build_item(net, match, gas=400_000):
    return batcher.Item(keccak(match.calldata()), gas, match.calldata(), net.matching)


def encode_settle(items):
    return batcher.encode_settle(items, Version.SECOND)


def settle_batch(net, items, value=None, suffix=b""):
    """Settle `items` with the gas that `batcher` computes. `value` defaults to the sum of their values."""
    gas = batcher.get_base_gas(Version.SECOND) + sum(
        batcher.compute_item_gas(item.call, item.gas, item.value, Version.SECOND) for item in items
    )
    value = sum(item.value for item in items) if value is None else value
    receipt = send_transaction(net, net.batcher, encode_settle(items) + suffix, gas, value)
    assert receipt["status"] == "0x1"
    results = batcher.parse_results(receipt["logs"], net.batcher)
    return [results[item.key] for item in items]


def simulate_batch(net, items, gas=16_000_000):
    data, value = batcher.encode_simulate(items, Version.SECOND), sum(item.value for item in items)
    return batcher.decode_simulation(call_contract(net, net.batcher, data, gas=hex(gas), value=hex(value)))
