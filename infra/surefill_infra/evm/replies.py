"""Parses JSON-RPC replies, and tolerates harmless differences between nodes.

A malformed reply raises `Unavailable`, like a missing one. Error messages never include its content.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from surefill_infra.errors import Unavailable
from surefill_infra.evm.blocks import Block, Log, TransactionReceipt
from surefill_infra.evm.rpc import RpcError, RpcReply, unwrap_reply
from surefill_infra.evm.values import ZERO_HASH, from_hex, parse_hash

MAX_TIMESTAMP = 10**11
"""The year 5138. A later time is in milliseconds."""
MAX_BLOCK_NUMBER = 2**53
_NO_BLOOM: tuple[set[int], ...] = (set(), {0}, {0xFF})


@contextlib.contextmanager
def guard_parsing(subject: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        raise Unavailable(f"malformed reply from a node: expected {subject}") from None


def parse_integer(value: Any, upper_bound: int = 2**256) -> int:
    """Parse hex text, or the JSON number that some nodes send. Call it inside `guard_parsing()`."""
    number = value if type(value) is int else 0 if value == "0x" else int(value, 16)
    if not 0 <= number < upper_bound:
        raise ValueError("out of range")
    return number


def parse_quantity(reply: RpcReply) -> int:
    with guard_parsing("number"):
        # A result of "0x" comes from a broken gateway, and does not mean zero.
        return parse_integer(None if reply == "0x" else unwrap_reply(reply))


def parse_data(reply: RpcReply) -> bytes:
    with guard_parsing("data"):
        return from_hex(unwrap_reply(reply))


def parse_block(reply: RpcReply) -> Block:
    fields: dict[str, Any] = unwrap_reply(reply)
    with guard_parsing("block"):
        if (block_hash := parse_hash(fields["hash"])) == ZERO_HASH:
            raise ValueError("not sealed")
        base_fee = fields.get("baseFeePerGas")
        return Block(
            number=parse_integer(fields["number"], MAX_BLOCK_NUMBER),
            hash=block_hash,
            parent_hash=parse_hash(fields["parentHash"]),
            timestamp=parse_integer(fields["timestamp"], MAX_TIMESTAMP),
            gas_limit=parse_integer(fields["gasLimit"]),
            base_fee_wei=None if base_fee is None else parse_integer(base_fee),
            transactions=frozenset(
                (entry if isinstance(entry, str) else entry["hash"]).lower()
                for entry in fields.get("transactions") or ()
            ),
        )


def parse_optional_block(reply: RpcReply) -> Block | None:
    """Parse a block, or return None if the node has no block at that height."""
    return None if reply is None or (isinstance(reply, RpcError) and reply.no_block) else parse_block(reply)


def parse_receipt(reply: RpcReply) -> TransactionReceipt:
    fields: dict[str, Any] = unwrap_reply(reply)
    with guard_parsing("receipt"):
        status, logs = fields["status"], fields.get("logs") or []
        if not isinstance(logs, list):
            raise TypeError("logs")

        succeeded = status if isinstance(status, bool) else parse_integer(status, 2) == 1
        # Some chains fill the bloom with ones instead of computing it.
        if succeeded and not logs and set(from_hex(fields.get("logsBloom") or "0x")) not in _NO_BLOOM:
            raise ValueError("logsBloom is set, but logs is empty")

        def parse_amount(name: str, upper_bound: int = 2**256) -> int:
            return parse_integer(fields.get(name) or 0, upper_bound)

        gas_used = parse_amount("gasUsed", 2**63)
        # The OP Stack's Jovian upgrade changed this formula, and added `daFootprintGasScalar` to receipts.
        scaled_gas = gas_used * parse_amount("operatorFeeScalar")
        is_jovian = fields.get("daFootprintGasScalar") is not None
        operator_fee_wei = parse_amount("operatorFeeConstant") + (
            scaled_gas * 100 if is_jovian else scaled_gas // 10**6
        )
        rollup_fee_wei = parse_amount("l1Fee") + operator_fee_wei
        return TransactionReceipt(
            tx_hash=parse_hash(fields["transactionHash"]),
            block_number=parse_integer(fields["blockNumber"], MAX_BLOCK_NUMBER),
            block_hash=parse_hash(fields.get("blockHash") or ZERO_HASH),
            succeeded=succeeded,
            gas_used=gas_used,
            fee_wei=gas_used * (parse_amount("effectiveGasPrice") or parse_amount("gasPrice"))
            + rollup_fee_wei,
            logs=logs,
        )


def parse_rewards(reply: RpcReply) -> list[int]:
    """Return the first percentile's tip for each block of `eth_feeHistory`, or zero where it is missing."""
    with guard_parsing("fee history"):
        if not (rows := unwrap_reply(reply)["reward"]):
            raise ValueError("no blocks")
        return [parse_integer(row[0] or 0) if row else 0 for row in rows]


def parse_logs(reply: RpcReply) -> list[Log]:
    """Parse logs, omitting those removed by a reorg."""
    with guard_parsing("logs"):
        if not isinstance(entries := [] if reply is None else unwrap_reply(reply), list):
            raise TypeError("logs")
        return [
            Log(
                tx_hash=parse_hash(fields["transactionHash"]),
                block_number=parse_integer(fields["blockNumber"], MAX_BLOCK_NUMBER),
                fields=fields,
            )
            for fields in entries
            if not fields.get("removed")
        ]
