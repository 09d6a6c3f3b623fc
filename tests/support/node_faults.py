"""Rules for `NodeProxy` that reproduce behaviour of real nodes which Anvil lacks."""

import zlib

from surefill_infra.evm.values import from_hex, keccak, to_hex
from tests.support.node_proxy import SEND, RpcCall, RpcErrorReply

RECEIPTS = ("eth_getTransactionReceipt", "eth_getBlockReceipts")
BLOCKS = ("eth_getBlockByNumber", "eth_getBlockByHash")
SIMULATIONS = ("eth_call", "eth_estimateGas", "eth_simulateV1")
STATE = (*SIMULATIONS, "eth_getTransactionCount", "eth_getBalance", "eth_getCode")
"""Methods whose second parameter is a block."""


def return_error(message, code=-32000, data=None):
    async def rule(call, forward):
        raise RpcErrorReply(message, code, data)

    return rule


def reject_as_unsupported():
    return return_error("the method does not exist/is not available", -32601)


def return_result(value):
    async def rule(call, forward):
        return value

    return rule


def rewrite_result(transform):
    """Apply `transform` to each non-null result, or to each item if the result is a list."""

    async def rule(call, forward):
        result = await forward(call)
        return (
            [transform(item) for item in result] if isinstance(result, list) else result and transform(result)
        )

    return rule


async def drop_transaction(call, forward):
    """On `SEND`: return the hash and drop the transaction."""
    return call.sent.hash


async def reject_batches(requests, forward):
    """On `BATCH`: reject the whole batch."""
    return {"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": "batches are not supported"}}


def limit_pool_size(limit, *, silent=False):
    """On `SEND`: pool only `limit` transactions per sender. reth returns an error; geth may be `silent`."""

    async def rule(call, forward):
        mined_nonce = int(await forward(RpcCall("eth_getTransactionCount", [call.sent.sender, "latest"])), 16)
        if call.sent.nonce < mined_nonce + limit:
            return await forward(call)
        if silent:
            return call.sent.hash
        raise RpcErrorReply("txpool is full", -32003)

    return rule


def require_minimum_tip(wei, message=None):
    """On `SEND`: reject a tip below `wei` with `message`, or drop it silently if `message` is None."""

    async def rule(call, forward):
        if call.sent.tip >= wei:
            return await forward(call)
        if message is None:
            return call.sent.hash
        raise RpcErrorReply(message.format(tip=call.sent.tip, minimum=wei))

    return rule


def report_tip(tip):
    """On eth_feeHistory: report `tip` for every block."""
    return rewrite_result(lambda history: history | {"reward": [[tip]] * 5})


def enforce_fee_cap(wei):
    """On `SEND`: enforce geth's cap on gas limit times max fee."""

    async def rule(call, forward):
        if (cost := call.sent.gas * call.sent.max_fee) > wei:
            raise RpcErrorReply(
                f"tx fee ({cost / 1e18:.2f} ether) exceeds the configured cap ({wei / 1e18:.2f} ether)"
            )
        return await forward(call)

    return rule


def charge_data_gas(per_byte):
    """On `SEND` and eth_estimateGas: charge gas for each compressed byte, as Arbitrum does."""

    async def rule(call, forward):
        is_send = call.method == SEND
        data = from_hex(call.params[0] if is_send else call.params[0]["data"])
        gas = per_byte * len(zlib.compress(data, 1))
        if not is_send:
            return hex(int(await forward(call), 16) + gas)
        if call.sent.gas < gas + 21_000:
            raise RpcErrorReply("intrinsic gas too low")
        return await forward(call)

    return rule


async def serve_latest_state(call, forward):
    """On `STATE`: use the latest block, whichever block was requested."""
    return await forward(RpcCall(call.method, [call.params[0], "latest", *call.params[2:]]))


async def _resolve_block_number(block, forward):
    """Return the number for a block tag, number or hash, or None for "latest" and "pending"."""
    if isinstance(block, dict):
        block = block.get("blockNumber") or block["blockHash"]
    if block in ("latest", "pending"):
        return None
    if block.startswith("0x") and len(block) < 66:
        return int(block, 16)
    result = await forward(RpcCall(BLOCKS[block.startswith("0x")], [block, False]))
    return result and int(result["number"], 16)


def _get_block_parameter(call):
    return call.params[1] if len(call.params) > 1 else "latest"


def prune_state(depth=0):
    """On `STATE`: serve only the state of the head and of the `depth` blocks before it."""

    async def rule(call, forward):
        number = await _resolve_block_number(_get_block_parameter(call), forward)
        if number is not None and number < int(await forward(RpcCall("eth_blockNumber", [])), 16) - depth:
            raise RpcErrorReply("missing trie node 5d1c0f (path ) state is not available, not found")
        return await forward(call)

    return rule


def freeze_head(head):
    """On `ANY`: hide all blocks after `head`. Transactions are still forwarded."""

    def is_visible(item):
        return int(item.get("blockNumber") or item.get("number") or "0x0", 16) <= head

    async def rule(call, forward):
        if call.method == "eth_blockNumber":
            return hex(head)
        params = [hex(head) if param in ("latest", "pending") else param for param in call.params]
        if call.method in STATE:
            number = await _resolve_block_number(_get_block_parameter(call), forward)
            if number is not None and number > head:
                raise RpcErrorReply("header not found")
            params[1:2] = params[1:2] or [hex(head)]
        result = await forward(RpcCall(call.method, params))
        if call.method == "eth_getLogs":
            return list(filter(is_visible, result))
        if call.method in (*RECEIPTS, *BLOCKS, "eth_getTransactionByHash") and result:
            return result if is_visible(result[0] if isinstance(result, list) else result) else None
        return result

    return rule


def add_foreign_transactions(count):
    """On `BLOCKS` and eth_getBlockReceipts: prepend a deposit and third-party transactions, as on Base."""

    def generate_transactions(block_hash, number):
        for index in range(count):
            digest = keccak(f"{block_hash} {index}".encode())
            common = {"blockHash": block_hash, "blockNumber": number, "transactionIndex": hex(index)}
            common |= {"from": to_hex(digest[:20]), "to": to_hex(digest[12:]) if index % 7 != 1 else None}
            common["type"] = "0x2" if index else "0x7e"
            # Old deposits have no nonce, and none has a fee or a signature.
            type_fields = {"nonce": hex(index % 4), "maxFeePerGas": "0x1"} if index else {"mint": "0x0"}
            transaction = {
                "hash": to_hex(digest),
                "input": "0x",
                "gas": "0x5208",
                "value": "0x0",
                **type_fields,
            }
            receipt = {"transactionHash": to_hex(digest), "status": hex(index % 2), "gasUsed": "0x5208"}
            yield common | transaction, common | receipt | {"logs": [], "effectiveGasPrice": "0x0"}

    async def rule(call, forward):
        result = await forward(call)
        if not result:
            return result
        if isinstance(result, list):
            return [
                receipt
                for _, receipt in generate_transactions(result[0]["blockHash"], result[0]["blockNumber"])
            ] + result
        padding = [
            tx if call.params[1] else tx["hash"]
            for tx, _ in generate_transactions(result["hash"], result["number"])
        ]
        return result | {"transactions": padding + result["transactions"]}

    return rule
