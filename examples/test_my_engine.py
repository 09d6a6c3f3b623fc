"""Tests as a user would write them for their own engine, which `settle_match` represents."""

import json
from urllib.request import Request, urlopen

import pytest

ONE = 10**18


def settle_match(executor, match, id):
    headers = {"Content-Type": "application/json", "Idempotency-Key": id}
    with urlopen(Request(f"{executor.url}/execute", json.dumps(match).encode(), headers)) as reply:
        return json.load(reply)


@pytest.fixture
def match(surefill_devnet):
    net, order = surefill_devnet, {"nonce": 1, "price": 100 * ONE, "amount": 10 * ONE}
    buy = net.sign_order(net.traders[0], is_bid=True, **order)
    sell = net.sign_order(net.traders[1], is_bid=False, **order)
    return net.request(buy, [sell], ONE)


def test_a_mined_revert_fills_nothing(surefill_executor, surefill_devnet, match):
    with surefill_executor.force_revert("out of margin"):
        reply = settle_match(surefill_executor, match, "pair-1")
    assert reply["receipt_status"] == "reverted"
    assert reply["revert"]["args"] == ["out of margin"]
    assert surefill_devnet.filled(surefill_devnet.traders[0].address, 1) == 0


def test_a_timeout_ends_in_one_fill(surefill_executor, surefill_devnet, match):
    with surefill_executor.force_timeout():
        assert settle_match(surefill_executor, match, "pair-1")["receipt_status"] == "timeout"
    assert settle_match(surefill_executor, match, "pair-1")["receipt_status"] == "success"
    assert surefill_devnet.filled(surefill_devnet.traders[0].address, 1) == ONE
