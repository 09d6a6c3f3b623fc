"""JSON-RPC results that are well-formed but wrong."""

from collections.abc import Callable
from dataclasses import dataclass

from surefill_infra.evm.values import ZERO_HASH
from tests.support.node_proxy import RpcErrorReply

_NONCE, _BLOCK = "eth_getTransactionCount", "eth_getBlockByNumber"
_OTHER_HASH = "0x" + "ab" * 32


@dataclass
class Corruption:
    name: str
    applies: Callable
    corrupt_result: Callable
    """Returns the wrong result for a correct one, or raises `RpcErrorReply`."""
    times: int = 1

    @classmethod
    def from_name(cls, name):
        return cls(name, *CORRUPTIONS[name])

    def try_trigger(self, method, params, result):
        if is_triggered := self.times and result is not None and self.applies(method, params):
            self.times -= 1
        return is_triggered


def _match_methods(*methods):
    return lambda method, params: method in methods


def _match_block_tag(tag):
    return lambda method, params: method == _BLOCK and params[0] == tag


def _is_numbered_block(method, params):
    return method == _BLOCK and params[0].startswith("0x")


def _is_simulation(method, params):
    return method in ("eth_simulateV1", "eth_estimateGas") or (method == "eth_call" and "from" in params[0])


def _is_lens_call(method, params):
    return method == "eth_call" and "to" not in params[0]


def _change_field(field, change):
    return lambda block: block | {field: block[field] and hex(change(int(block[field], 16)))}


def _replace_words(word):
    return lambda result: "0x" + f"01{word:064x}" * (len(result) // 66)


def _raise_error(message, code):
    def raise_error(result):
        raise RpcErrorReply(message, code)

    return raise_error


def _inflate_gas(result):
    if isinstance(result, str):
        return hex(10**12)
    return [{"calls": [call | {"gasUsed": hex(10**12)} for call in result[0]["calls"]]}]


CORRUPTIONS = {
    "huge_nonce": (_match_methods(_NONCE), lambda nonce: hex(10**9 + 1), 4),
    "higher_nonce": (_match_methods(_NONCE), lambda nonce: hex(int(nonce, 16) + 2)),
    "zero_nonce": (_match_methods(_NONCE), lambda nonce: "0x0"),
    "milliseconds": (_match_block_tag("latest"), _change_field("timestamp", lambda time: time * 1000)),
    "next_year": (_match_block_tag("latest"), _change_field("timestamp", lambda time: time + 365 * 86_400)),
    "huge_height": (_match_block_tag("latest"), _change_field("number", lambda number: number + 10**6)),
    "tiny_gas_limit": (_match_block_tag("latest"), _change_field("gasLimit", lambda gas: 5000)),
    "huge_base_fee": (_match_block_tag("latest"), _change_field("baseFeePerGas", lambda fee: fee * 10**9)),
    "zero_finalized": (_match_block_tag("finalized"), lambda block: block | {"hash": ZERO_HASH}),
    "other_finalized": (_match_block_tag("finalized"), lambda block: block | {"hash": _OTHER_HASH}),
    "higher_finalized": (_match_block_tag("finalized"), _change_field("number", lambda number: number + 3)),
    "finalized_rate_limit": (_match_block_tag("finalized"), _raise_error("rate limit exceeded", -32005)),
    "other_block": (_is_numbered_block, lambda block: block | {"hash": _OTHER_HASH}),
    "empty_block": (_is_numbered_block, lambda block: block | {"transactions": []}),
    "outage_that_reverts": (
        _is_simulation,
        _raise_error("upstream unavailable, reverting to fallback", -32603),
    ),
    "bare_revert": (_is_simulation, _raise_error("execution reverted", 3)),
    "huge_gas": (_match_methods("eth_simulateV1", "eth_estimateGas"), _inflate_gas),
    "zero_state": (_is_lens_call, _replace_words(0)),
    "huge_state": (_is_lens_call, _replace_words(2**200)),
    "zero_balance": (_match_methods("eth_getBalance"), lambda balance: "0x0"),
    "huge_tip": (_match_methods("eth_feeHistory"), lambda history: {"reward": [[hex(10**24)]]}),
    "no_logs": (_match_methods("eth_getLogs"), lambda logs: []),
}
