"""A JSON-RPC node of the model chain, and a faulty transport to it."""

import asyncio

from surefill_contracts import batcher
from surefill_infra.errors import Unavailable
from surefill_infra.evm.values import ZERO_HASH, from_hex, to_hex
from tests.simulation import execution, sample_contracts, venue
from tests.simulation.chain import TIP_WEI, Transaction
from tests.simulation.execution import BATCHER, Execution
from tests.simulation.world import get_current_process
from tests.support.node_proxy import RpcErrorReply

MISLEADING_ERRORS = (
    "nonce too low",
    "already known",
    "transaction underpriced",
    "insufficient funds",
    "rejected",
)
"""Error messages that a faulty node returns whether or not it pooled the transaction."""

_CONTRACTS = (venue.MATCHING, venue.MODULE, BATCHER, *sample_contracts.ADDRESSES.values())


class Node:
    def __init__(self, world, chain, name):
        self._world, self._chain, self.name = world, chain, name
        self.clear_faults()

    def clear_faults(self):
        self.lagging_head = None
        """The head that it reports while lagging, which may be on an orphaned fork."""
        self.lagging_probability = 1
        """Below 1, it models a load balancer with only some lagging backends."""
        self.lagging_until = self.down_until = self.hide_receipts_until = self.false_replies_until = 0
        self.corruptions = []
        """Each corrupts the next responses that it applies to."""

    def handle_rpc_call(self, call):
        is_lagging = self._is_before(self.lagging_until) and self._world.draw_bool(self.lagging_probability)
        self.head = self.lagging_head if is_lagging else self._chain.head
        try:
            if call["method"] in self._world.plan.unsupported:
                raise RpcErrorReply("method not found", -32601)
            result = getattr(self, call["method"])(*call["params"])
            for corruption in self.corruptions:
                if corruption.try_trigger(call["method"], call["params"], result):
                    self._world.record_event(f"corrupt_{corruption.name}", self.name, call["method"])
                    return {"id": call["id"], "result": corruption.corrupt_result(result)}
            return {"id": call["id"], "result": result}
        except venue.Revert as revert:
            error = RpcErrorReply("execution reverted", 3, to_hex(revert.data))
        except RpcErrorReply as rejection:
            error = rejection
        return {"id": call["id"], "error": error.error}

    def web3_clientVersion(self):
        return "model"

    def eth_chainId(self):
        return hex(venue.CHAIN_ID)

    def eth_blockNumber(self):
        return hex(self.head.number)

    def eth_gasPrice(self):
        return hex(self._chain.base_fee_wei + self._chain.min_tip_wei)

    def eth_feeHistory(self, *_):
        return {"reward": [[hex(TIP_WEI)]]}

    def eth_maxPriorityFeePerGas(self):
        return hex(TIP_WEI)

    def eth_getBalance(self, address, tag):
        return hex(0 if address in self._chain.empty_wallets else 10**20)

    def eth_getCode(self, address, tag):
        return "0x60" if address in _CONTRACTS else "0x"

    def eth_getTransactionCount(self, address, tag):
        block = self._require_block(tag)
        return hex(
            self._chain.get_pending_nonce(address, block) if tag == "pending" else block.get_nonce(address)
        )

    def eth_getBlockByNumber(self, tag, full_transactions):
        if (block := self._find_block(tag)) is None or (
            full_transactions and self._is_before(self.hide_receipts_until)
        ):
            return None
        transactions = [receipt.transaction for receipt in block.receipts]
        return {
            "number": hex(block.number),
            "hash": block.hash,
            "parentHash": block.path[-2].hash if block.number else ZERO_HASH,
            "timestamp": hex(block.timestamp),
            "gasLimit": hex(30_000_000),
            "baseFeePerGas": None if self._world.plan.legacy_fees else hex(block.base_fee_wei),
            "transactions": [_encode_transaction(t) if full_transactions else t.hash for t in transactions],
        }

    def eth_getTransactionReceipt(self, tx_hash):
        """Return the canonical receipt, or else one from an orphaned fork, as a node's index can."""
        receipts, path = self._chain.receipts.get(tx_hash, ()), self.head.path
        canonical = [r for r in receipts if r.block.number < len(path) and path[r.block.number] is r.block]
        stale = [r for r in receipts if self._world.faults_enabled and not self._chain.is_canonical(r.block)]
        return (
            None
            if self._is_before(self.hide_receipts_until)
            else next(map(_encode_receipt, canonical or stale), None)
        )

    def eth_getBlockReceipts(self, tag):
        block = self._find_block(tag)
        return (
            None
            if block is None or self._is_before(self.hide_receipts_until)
            else list(map(_encode_receipt, block.receipts))
        )

    def eth_getTransactionByHash(self, tx_hash):
        mined = (r.transaction for r in self._chain.receipts.get(tx_hash, ()) if r.block in self.head.path)
        return next(
            (_encode_transaction(t) for t in (*mined, *self._chain.pool.values()) if t.hash == tx_hash), None
        )

    def eth_getLogs(self, query):
        if "blockHash" in query:
            if not (blocks := [block for block in self.head.path if block.hash == query["blockHash"]]):
                raise RpcErrorReply("unknown block")
        else:
            blocks = self.head.path[
                int(query["fromBlock"], 16) : self._require_block(query["toBlock"]).number + 1
            ]
        logs = (log for block in blocks for receipt in block.receipts for log in _encode_logs(receipt))
        return [log for log in logs if log["topics"][: len(query["topics"])] == query["topics"]]

    def eth_call(self, call, tag, overrides=None):
        state, data = self._require_block(tag).state, from_hex(call["data"])
        if "to" not in call:
            return to_hex(execution.read_through_lens(state, data))
        if "from" not in call:
            return to_hex(state.get(data, 0).to_bytes(32))
        return to_hex(self._simulate_alone(call, tag)[0])

    def eth_estimateGas(self, call, tag="latest", overrides=None):
        if call["to"] not in _CONTRACTS:
            return hex(21_000 + 16 * len(from_hex(call["data"])))
        return hex(self._simulate_alone(call, tag)[1])

    def eth_createAccessList(self, call, tag, overrides=None):
        return {"accessList": [], "gasUsed": hex(self._simulate_alone(call, tag)[1])}

    def eth_simulateV1(self, request, tag):
        """As on geth, its block is 12 seconds after the last unless the request says otherwise."""
        [simulated], block, results = request["blockStateCalls"], self._require_block(tag), []
        overrides, state = simulated.get("blockOverrides", {}), dict(block.state)
        timestamp = int(overrides.get("time", hex(block.timestamp + 12)), 16)
        base_fee_wei = int(overrides.get("baseFeePerGas", "0x0"), 16)
        for call in simulated["calls"]:
            try:
                data, gas, logs = self._simulate(call, state, block, timestamp, base_fee_wei)
                results.append(
                    {"status": "0x1", "gasUsed": hex(gas), "returnData": to_hex(data), "logs": logs}
                )
            except venue.Revert as revert:
                error = {"code": 3, "message": "execution reverted", "data": to_hex(revert.data)}
                gas_used = "0x5208" if revert.data else call["gas"]
                results.append({"status": "0x0", "gasUsed": gas_used, "returnData": "0x", "error": error})
        return [{"calls": results}]

    def eth_sendRawTransaction(self, raw):
        world, transaction = self._world, Transaction.decode(from_hex(raw))
        is_reply_false = self._is_before(self.false_replies_until)
        rejection = None if is_reply_false and world.draw_bool(0.5) else self._chain.add_to_pool(transaction)
        rejection = world.rng.choice((None, *MISLEADING_ERRORS)) if is_reply_false else rejection
        world.record_event(
            "send", self.name, transaction, rejection or "accepted", "(false reply)" * is_reply_false
        )
        if rejection:
            raise RpcErrorReply(rejection)
        return transaction.hash

    def _simulate_alone(self, call, tag):
        """As on geth, the base fee is zero for a call that names no price."""
        block = self._require_block(tag)
        base_fee_wei = block.base_fee_wei if _get_gas_price(call) else 0
        return self._simulate(call, dict(block.state), block, block.timestamp, base_fee_wei)

    def _simulate(self, call, state, block, timestamp, base_fee_wei):
        """Run `call` on `state`, and return its return data, gas and logs."""
        base_fee_wei = None if self._world.plan.legacy_fees else base_fee_wei
        simulation = Execution(state, block.number, timestamp, 1, base_fee_wei, _get_gas_price(call))
        to, data, value = call["to"], from_hex(call["data"]), int(call.get("value", "0x0"), 16)
        try:
            if to == BATCHER:
                is_settle = data[:4] in batcher.SETTLE_SELECTORS.values()
                results = simulation.execute_batch(
                    data, value, batcher.decode_settle if is_settle else batcher.decode_simulate
                )
                return execution.encode_results(results), simulation.gas_used, simulation.logs
            if to not in _CONTRACTS:
                return b"", 21_000, []
            returned = simulation.execute_direct(
                to, data, value, int(call.get("gas", hex(execution.MAX_GAS)), 16)
            )
            return returned.data, returned.gas, simulation.logs
        finally:
            for simulated in simulation.calls:
                self._chain.simulated_at[simulated].add((block, timestamp))

    def _is_before(self, until):
        return self._world.loop.now < until

    def _find_block(self, tag):
        head = self.head
        tags = {
            "latest": -1,
            "pending": -1,
            "safe": max(0, head.number - 2),
            "finalized": head.finalized_number,
        }
        number = tags[tag] if tag in tags else int(tag, 16)
        return head.path[number] if number <= head.number else None

    def _require_block(self, tag):
        if (block := self._find_block(tag)) is None:
            raise RpcErrorReply("header not found")
        return block


class NodeTransport:
    """One process's `Transport` to one node. `on_send` sees each transaction as it leaves the process."""

    def __init__(self, world, node, on_send):
        self._world, self._node, self._on_send, self._process = world, node, on_send, get_current_process()

    async def exchange(self, message):
        world, node, calls = self._world, self._node, message if isinstance(message, list) else [message]
        raw_transactions = [
            from_hex(call["params"][0]) for call in calls if call["method"] == "eth_sendRawTransaction"
        ]
        await self._process.pass_io_point(0, has_effect=bool(raw_transactions))
        for raw in raw_transactions:
            self._on_send(raw)
        if world.loop.now < node.down_until:
            raise Unavailable("refused")
        if world.should_inject("lost_rpc"):
            for call in calls if raw_transactions and world.draw_bool(0.7) else ():
                world.loop.call_later(world.rng.choice((0, 0, 1, 4)), node.handle_rpc_call, call)
            raise Unavailable("cut")
        await self._simulate_latency(has_effect=False)
        replies = [node.handle_rpc_call(call) for call in calls]
        if world.faults_enabled and (start_fault := world.pending_rpc_faults.pop(calls[0]["method"], None)):
            await asyncio.wait([start_fault()], timeout=0.01)
        await self._simulate_latency(has_effect=bool(raw_transactions))
        return replies[::-1] if calls is message else replies[0]

    async def close(self):
        pass

    async def _simulate_latency(self, *, has_effect):
        await self._world.inject_delay("slow_rpc")
        await self._process.pass_io_point(has_effect=has_effect)


def _encode_transaction(transaction):
    return {
        "hash": transaction.hash,
        "from": transaction.sender,
        "nonce": hex(transaction.nonce),
        "to": transaction.to,
        "input": to_hex(transaction.data),
        "accessList": [{"address": address, "storageKeys": []} for address in transaction.access_list],
        "value": hex(transaction.value),
        "gas": hex(transaction.gas),
        "maxFeePerGas": hex(transaction.max_fee_wei),
        "maxPriorityFeePerGas": hex(transaction.tip_wei),
    }


def _encode_receipt(receipt):
    return {
        "transactionHash": receipt.transaction.hash,
        "blockNumber": hex(receipt.block.number),
        "blockHash": receipt.block.hash,
        "status": hex(receipt.succeeded),
        "gasUsed": hex(receipt.gas_used),
        "effectiveGasPrice": hex(receipt.price_wei),
        "logs": _encode_logs(receipt),
    }


def _encode_logs(receipt):
    location = {"transactionHash": receipt.transaction.hash, "blockNumber": hex(receipt.block.number)}
    return [log | location for log in receipt.logs]


def _get_gas_price(call):
    return int(call.get("maxFeePerGas") or call.get("gasPrice") or "0x0", 16)
