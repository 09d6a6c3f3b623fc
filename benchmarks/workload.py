"""The matches that every relay receives, and the check that the chain filled each exactly once."""

from dataclasses import dataclass, replace
from functools import cache
from random import Random

import orjson

from surefill.devnet import Devnet
from surefill_contracts import lens
from surefill_contracts.derive import calldata
from surefill_infra.evm.values import ONE, from_hex, to_hex


@dataclass(frozen=True, slots=True)
class Workload:
    bodies: list[bytes]
    expected: dict[tuple[str, int], int]
    """The expected filled amount of each order, by owner and nonce."""


def build_workload(
    net: Devnet, count: int, *, makers: int = 1, manager_bytes: int = 0, first_nonce: int = 0
) -> Workload:
    """Build matches that half fill new orders, so that a duplicate fill would succeed and be visible."""
    # Every devnet is otherwise the same, so the signing is done once.
    offline_net = replace(net, rpc_url="", producer=None)
    return _sign_matches(offline_net, range(first_nonce, first_nonce + count), makers, manager_bytes)


@cache
def _sign_matches(net: Devnet, nonces: range, makers: int, manager_bytes: int) -> Workload:
    random, work = Random(0), Workload([], {})
    for nonce in nonces:
        orders, is_bid = [], random.random() < 0.5
        for index, trader in enumerate(random.sample(net.traders, 1 + makers)):
            amount = ONE if index else makers * ONE
            order_is_bid = is_bid != bool(index)
            orders.append(
                net.sign_order(trader, nonce=nonce, price=100 * ONE, amount=2 * amount, is_bid=order_is_bid)
            )
            work.expected[trader.address, nonce] = amount
        request = net.request(orders[0], orders[1:], ONE, manager_data=random.randbytes(manager_bytes))
        work.bodies.append(orjson.dumps({"id": f"match-{nonce}", **request}))
    return work


def check_on_chain(net: Devnet, expected: dict[tuple[str, int], int]) -> None:
    reads = [(net.trade_module, calldata.encode_filled(*order)) for order in expected]
    found = []
    for start in range(0, len(reads), lens.MAX_READS):
        call = {"data": to_hex(lens.encode_reads(reads[start : start + lens.MAX_READS]))}
        found += lens.decode_words(from_hex(net.rpc("eth_call", call, "latest")))
    if mismatch_count := sum(
        expected_amount != actual_amount
        for expected_amount, actual_amount in zip(expected.values(), found, strict=True)
    ):
        raise RuntimeError(
            f"{mismatch_count} of {len(found)} orders have an unexpected filled amount on chain"
        )
