"""Runs probes and real matches with `eth_call`.

A real venue exposes no balances, and its errors name no account. A state override gives each signer code
that accepts any signature, so that any trade can be simulated in its name.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Sequence

from surefill_contracts.derive.match import Action, FillDetail, Match, OrderData, TradeData
from surefill_executor.interface.client import ExecutorClient
from surefill_executor.interface.wire import Status
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_infra.evm.rpc import RpcCall, RpcError
from surefill_infra.evm.values import ONE, to_hex
from surefill_matcher.chain.reader import BALANCE_OVERRIDE, ChainReader
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.probes import SIGNATURE_ERROR, Leg, Probe

STATUS_TIMEOUT_S = 1
MAX_REJECTIONS = 3
HIGH_GAS_PRICE_WEI = 10**12
"""Above any base fee. Simulations default to a price of zero, by which a wallet can recognize them."""
_ACCEPT_ANY_SIGNATURE = {"code": "0x631626ba7e60e01b60005260206000f3"}


class Simulator:
    """A simulation returns its revert data, or None if it passed, or raises `Unavailable`."""

    def __init__(self, ledger: Ledger, chain: ChainReader, executor: ExecutorClient, alerts: Alerts) -> None:
        self._ledger, self._chain, self._executor, self._alerts = ledger, chain, executor, alerts
        self._sender: str | None = None
        self._sender_lock, self._retry_sender_at = asyncio.Lock(), 0.0
        self._rejection_count = 0

    async def run_probes(self, probes: Sequence[Probe], block: int | None = None) -> list[bytes | None]:
        if not probes:
            return []
        reverts = await self._run_matches(list(map(self._build_match, probes)), block)
        if SIGNATURE_ERROR in reverts:
            self._count_rejection()
            raise Unavailable("the node ignores state overrides")
        self._rejection_count = 0
        self._alerts.clear_alert("probes_refused", "node")
        return reverts

    async def replay_match(
        self, match: Match, block: int, gas: int | None = None, real_signer: str | None = None
    ) -> bytes | None:
        """Only `real_signer` keeps its own code."""
        return (await self._run_matches([match], block, gas, real_signer))[0]

    async def refresh_sender(self) -> None:
        """Fetch an address that the venue allows to settle. Keep the last one if the executor is down."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STATUS_TIMEOUT_S):
                if isinstance(status := await self._executor.status(), Status) and status.keys:
                    self._sender = status.batcher or status.keys[0].address

    async def _run_matches(
        self,
        matches: Sequence[Match],
        block: int | None,
        gas: int | None = None,
        real_signer: str | None = None,
    ) -> list[bytes | None]:
        sender, calls = await self._get_sender(), list[RpcCall]()
        for match in matches:
            call = {"from": sender, "to": self._chain.matching, "data": to_hex(match.calldata())}
            overrides = {a.signer: _ACCEPT_ANY_SIGNATURE for a in match.actions if a.signer != real_signer}
            if gas:
                call["gas"], call["gasPrice"], overrides[sender] = (
                    hex(gas),
                    hex(HIGH_GAS_PRICE_WEI),
                    BALANCE_OVERRIDE,
                )
            calls.append(("eth_call", (call, "latest" if block is None else hex(block), overrides)))
        results = await self._chain.nodes.rpc_batch(calls)
        for result in results:
            if isinstance(result, Unavailable) and not (isinstance(result, RpcError) and result.reverted):
                # An error at a numbered block may only mean that the node lacks that block.
                if isinstance(result, RpcError) and not result.limit and block is None:
                    self._count_rejection()
                raise result
        return [result.revert_data if isinstance(result, RpcError) else None for result in results]

    def _count_rejection(self) -> None:
        self._rejection_count += 1
        if self._rejection_count >= MAX_REJECTIONS:
            cause = "the node refuses or ignores state overrides in eth_call, so funds are not checked"
            self._alerts.raise_alert("probes_refused", "node", cause)

    async def _get_sender(self) -> str:
        async with self._sender_lock:
            if self._sender is None and (started_at := time.monotonic()) >= self._retry_sender_at:
                await self.refresh_sender()
                # New orders wait for this request, so it may take at most a tenth of the time.
                self._retry_sender_at = started_at + 10 * (time.monotonic() - started_at)
        if self._sender is None:
            raise Unavailable("the executor has not reported its keys")
        return self._sender

    def _build_match(self, probe: Probe) -> Match:
        leg, counterparty = probe
        opposite_leg = Leg(counterparty._replace(is_bid=not leg.party.is_bid), leg.amount, leg.price)
        fill = FillDetail.model_construct(
            filled_account=counterparty.subaccount_id, amount_filled=leg.amount, price=leg.price, fee=0
        )
        order_data = OrderData.model_construct(
            taker_account=leg.party.subaccount_id,
            taker_fee=leg.fee,
            fill_details=(fill,),
            manager_data=self._ledger.rules.manager_data,
        )
        actions = self._build_action(leg), self._build_action(opposite_leg)
        return Match.model_construct(actions=actions, signatures=(bytes(65),) * 2, order_data=order_data)

    def _build_action(self, leg: Leg) -> Action:
        if (market := self._ledger.markets.get(leg.party.symbol)) is None:
            raise Unavailable(f"the market {leg.party.symbol} is no longer listed")
        terms = TradeData(
            asset=market.asset,
            sub_id=market.sub_id,
            limit_price=leg.price,
            desired_amount=leg.amount,
            worst_fee=leg.fee * ONE // leg.amount,
            recipient_id=leg.party.recipient_id,
            is_bid=leg.party.is_bid,
        )
        return Action.model_construct(
            subaccount_id=leg.party.subaccount_id,
            # An owner who could predict the nonce could bind it on chain, and make every probe fail.
            nonce=int(secrets.token_hex(32), 16),
            module=market.module or self._chain.modules[0],
            data=terms.encode(),
            expiry=2**63,
            owner=leg.party.owner,
            signer=leg.party.owner,
        )
