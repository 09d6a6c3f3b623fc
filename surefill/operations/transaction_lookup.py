"""Determine from the chain alone what a transaction settled, whoever sent it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Self

from surefill.operations import venue_history
from surefill.operations.call_decoding import DecodedCall, decode_input
from surefill.operations.chain_transaction import (
    ChainCall,
    ChainMatch,
    ChainOrder,
    ChainResult,
    ChainTransaction,
    LoggedFill,
)
from surefill.operations.connections import Connections
from surefill.operations.known_contracts import KnownContracts
from surefill.operations.web3_reads import Web3Reads
from surefill_contracts.derive.decoding import decode_order_matches
from surefill_contracts.derive.match import Match, TradeData
from surefill_executor.domain import results
from surefill_executor.domain.evidence import Inclusion, NonceUse, Receipt
from surefill_executor.domain.routes import Route
from surefill_executor.interface import wire
from surefill_infra.errors import Unavailable
from surefill_infra.evm.finality import fetch_confirmed_number, fetch_finalized_block
from surefill_infra.evm.heads import HeadReader
from surefill_infra.evm.profile import Depth, load_profile
from surefill_infra.evm.reads import fetch_canonical_receipt
from surefill_infra.evm.rpc import Nodes, RpcError
from surefill_infra.evm.values import to_hex
from surefill_infra.tasks import RequestCoalescer

_RESULTS: dict[type, ChainResult] = {
    results.Settled: "settled",
    results.SettledBefore: "already_settled",
    results.Reverted: "reverted",
    results.NotRun: "not_run",
    results.Unproven: "unconfirmed",
}
_ResultAndRevertData = tuple[ChainResult, bytes | None]


class TransactionLookup:
    def __init__(
        self, nodes: Nodes, known: KnownContracts, depth: Depth, block_numbers: tuple[int, int, int]
    ) -> None:
        self._nodes, self._known, self._depth = nodes, known, depth
        self._head_number, self._confirmed_number, self._finalized_number = block_numbers
        self._reads, self._fetch_filled = Web3Reads(nodes), RequestCoalescer(self._fetch_filled_amounts)

    @classmethod
    async def create(cls, connections: Connections) -> Self:
        known, nodes = KnownContracts.load(connections.settings), await connections.connect_nodes()
        depth = (await load_profile(nodes, connections.settings)).confirmations
        head = await HeadReader(nodes).fetch_head()
        confirmed_number = await fetch_confirmed_number(nodes, head, depth)
        finalized = await fetch_finalized_block(nodes, head)
        return cls(nodes, known, depth, (head.number, confirmed_number, finalized.number))

    async def fetch_transaction(self, tx_hash: str) -> ChainTransaction:
        transaction = ChainTransaction(tx_hash=tx_hash, status="not_found", required=str(self._depth))
        if (sent := await self._reads.fetch_transaction(tx_hash)) is None:
            return transaction
        transaction.status, transaction.sender, transaction.nonce, transaction.to = (
            "pending",
            sent.sender,
            sent.nonce,
            sent.to,
        )
        route, calls = decode_input(sent, self._known.allowed)
        outcomes: list[_ResultAndRevertData] = [("not_mined", None)] * len(calls)
        if receipt := await self._fetch_receipt(tx_hash):
            transaction.status = "success" if receipt.succeeded else "reverted"
            transaction.block_number = number = receipt.inclusion.block_number
            transaction.confirmations = max(self._head_number - number, 0) + 1
            transaction.deep, transaction.final = receipt.is_confirmed, number <= self._finalized_number
            transaction.gas_used, transaction.fee_wei = receipt.gas_used, receipt.fee_wei
            transaction.is_transfer = not sent.data and not receipt.logs
            if receipt.succeeded:
                outcomes, transaction.other_fills = self._classify_calls(route, calls, receipt)
            elif calls:
                outcomes = [("reverted", await self._fetch_revert_data(sent, number))] * len(calls)
        for described in await asyncio.gather(*map(self._describe_call, calls, outcomes)):
            if isinstance(described, ChainMatch):
                transaction.matches.append(described)
            else:
                transaction.calls.append(described)
        return transaction

    def _classify_calls(
        self, route: Route | None, calls: Sequence[DecodedCall], receipt: Receipt
    ) -> tuple[list[_ResultAndRevertData], list[LoggedFill]]:
        """Decode the results with `route`, and require the module's logs to confirm each fill."""
        trusted_modules = self._known.trade_modules or {
            call.module for call in calls if call.match and call.module
        }
        unmatched_fills = Counter(_decode_logged_fills(receipt, sorted(trusted_modules)))
        emitters = {str(log.get("address")).lower() for log in receipt.logs}
        route_results = (
            route.decode_results(receipt, [call.to_batch_item() for call in calls])
            if route
            else [None] * len(calls)
        )
        outcomes: list[_ResultAndRevertData] = []
        for call, route_result in zip(calls, route_results, strict=True):
            result = _RESULTS.get(type(route_result), "unknown")
            if call.match and (result == "settled" or not route):
                if (fills := Counter(_list_expected_fills(call.match))) <= unmatched_fills:
                    result, unmatched_fills = "settled", unmatched_fills - fills
                else:
                    # Another contract may have queued the match for later.
                    result = "unconfirmed" if route and call.module not in emitters else "unknown"
            elif result == "settled" and call.kind is None:
                result = "unknown"  # Without its ABI, the event that proves it is unknown.
            elif result == "settled" and call.module and not (call.found.tag or call.module in emitters):
                result = "unknown"  # Anybody can send an action to an address that accepts everything.
            outcomes.append(
                (result, route_result.data if isinstance(route_result, results.Reverted) else None)
            )
        return outcomes, list(unmatched_fills.elements())

    async def _describe_call(
        self, call: DecodedCall, outcome: _ResultAndRevertData
    ) -> ChainMatch | ChainCall:
        (result, revert_data), revert, tag = outcome, None, call.found.tag
        if revert_data is not None:
            decoded = self._known.decoder.decode_revert(revert_data)
            revert = wire.Revert(name=decoded.name, args=decoded.args, data=decoded.data)
        if match := call.match:
            orders = await asyncio.gather(
                *(self._describe_order(match, index) for index in range(len(match.actions)))
            )
            return ChainMatch(
                result=result, revert=revert, tag=tag, module=match.actions[0].module, orders=orders
            )
        return ChainCall(
            result=result,
            revert=revert,
            tag=tag,
            kind=None if call.kind == "trade" else call.kind,
            to=call.found.to or None,
            function=call.function,
            module=call.module,
            value=call.found.value,
        )

    async def _describe_order(self, match: Match, index: int) -> ChainOrder:
        action, fills = match.actions[index], match.order_data.fill_details
        terms, order_fills = TradeData.decode(action.data), fills[index - 1 : index] if index else fills
        filled = None
        with contextlib.suppress(Unavailable):
            filled = await self._fetch_filled((action.module, action.owner, action.nonce))
        return ChainOrder.model_construct(
            role="maker" if index else "taker",
            owner=action.owner,
            subaccount_id=action.subaccount_id,
            nonce=action.nonce,
            side="buy" if terms.is_bid else "sell",
            amount=sum(fill.amount_filled for fill in order_fills),
            price=order_fills[0].price if len(order_fills) == 1 else None,
            size=terms.desired_amount,
            filled=filled,
        )

    async def _fetch_filled_amounts(
        self, orders: list[venue_history.OrderKey]
    ) -> list[int | Exception | None]:
        return [*await venue_history.fetch_filled_amounts(self._nodes, orders)]

    async def _fetch_receipt(self, tx_hash: str) -> Receipt | None:
        if (receipt := await fetch_canonical_receipt(self._nodes, tx_hash)) is None:
            return None
        return Receipt(
            inclusion=Inclusion(tx_hash, receipt.block_number, receipt.block_hash),
            succeeded=receipt.succeeded,
            canonical=True,
            is_confirmed=receipt.block_number <= self._confirmed_number or self._depth == 1,
            logs=receipt.logs,
            gas_used=receipt.gas_used,
            fee_wei=receipt.fee_wei,
        )

    async def _fetch_revert_data(self, sent: NonceUse, block_number: int) -> bytes | None:
        """Replay `sent` for its revert data. Return None if the node lacks the state at `block_number`."""
        call = {"from": sent.sender, "to": sent.to, "data": to_hex(sent.data)}
        call |= {"gas": hex(sent.gas), "value": hex(sent.value)}
        [reply] = await self._nodes.rpc_batch([("eth_call", (call, hex(block_number)))])
        return reply.revert_data if isinstance(reply, RpcError) and reply.reverted else None


def _decode_logged_fills(receipt: Receipt, modules: Sequence[str]) -> Iterator[LoggedFill]:
    for module in modules:
        for fill in decode_order_matches(receipt.logs, module):
            yield LoggedFill(
                module=module, taker_account=fill.taker, maker_account=fill.maker, amount=fill.base_amount
            )


def _list_expected_fills(match: Match) -> Iterator[LoggedFill]:
    for fill in match.order_data.fill_details:
        yield LoggedFill(
            module=match.actions[0].module,
            taker_account=match.order_data.taker_account,
            maker_account=fill.filled_account,
            amount=fill.amount_filled,
        )
