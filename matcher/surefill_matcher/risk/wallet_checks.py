"""Detects signers that have code, applies their gas budget, and attributes failures to them."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial

from surefill_contracts.derive.eip712 import action_digest
from surefill_contracts.derive.match import Match
from surefill_executor.interface.wire import Reason, State
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.rpc import RpcError
from surefill_infra.evm.rpc.errors import Limit
from surefill_infra.evm.signing import recover_signer
from surefill_infra.tasks import RequestCoalescer
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.domain.failures import Cause, Diagnosis
from surefill_matcher.domain.gas import MAX_TRANSACTION_GAS, WALLET_GAS
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import CancelReason, Order, SignedOrder
from surefill_matcher.domain.owners import Fault
from surefill_matcher.domain.probes import SIGNATURE_ERROR
from surefill_matcher.domain.reservations import Reservation
from surefill_matcher.domain.wallets import is_predictable
from surefill_matcher.risk.simulator import HIGH_GAS_PRICE_WEI, Simulator


class WalletChecker:
    def __init__(self, ledger: Ledger, chain: ChainReader, simulator: Simulator) -> None:
        self._ledger, self._wallets, self._chain, self._simulator = ledger, ledger.wallets, chain, simulator
        self._classify_signer: RequestCoalescer[SignedOrder, None] = RequestCoalescer(
            self._fetch_signer_codes
        )
        self._trace_lock = asyncio.Lock()
        self.plain_keys: set[str] = set()
        """A cache that must be cleared periodically, since EIP-7702 can give a key code at any time."""

    async def classify_signers(self, orders: Iterable[SignedOrder], *, refresh: bool = False) -> None:
        """Add each signer that has code to `ledger.wallets`. `refresh` bypasses `plain_keys`."""
        unknown = [o for o in orders if refresh or o.action.signer not in self.plain_keys]
        if unknown := [o for o in unknown if o.action.signer not in self._wallets.settled]:
            await asyncio.gather(*map(self._classify_signer, unknown))

    async def is_within_budget(self, signed: SignedOrder) -> bool:
        """A new wallet needs budget for one `max_gas`, unless its signature check is predictable."""
        signer, has_budget = signed.action.signer, partial(self._wallets.has_budget, now=self._chain.now())
        if not self._wallets.is_new(signer) or has_budget(self._ledger.gas_caps.get_cap(signed.symbol, 1)):
            return True
        arguments = signer, action_digest(self._chain.separator, signed.action), signed.signature
        try:
            async with self._trace_lock:
                trace = await self._chain.trace_wallet(*arguments)
            return trace is not None and is_predictable(trace)
        except Unavailable as error:  # Providers reject debug_traceCall with many different errors.
            if isinstance(error, RpcError) and error.limit is Limit.SIZE:
                return False
        return has_budget(0) and await self._chain.verify_wallet_signature(
            *arguments, price_wei=HIGH_GAS_PRICE_WEI
        )

    async def diagnose_failure(
        self, failed: Reservation, orders: Sequence[Order], match: Match, block: int
    ) -> Diagnosis:
        """Diagnose a match that passes once its signatures are overridden and its gas is not capped."""
        await self.classify_signers((order.signed for order in orders), refresh=True)
        wallet_orders = {
            o.signed.action.signer: o for o in orders if o.signed.action.signer in self._wallets.settled
        }
        replay, max_gas = partial(self._simulator.replay_match, match), failed.max_gas or MAX_TRANSACTION_GAS
        is_over_cap = failed.reason == Reason.TOO_LARGE and max_gas < MAX_TRANSACTION_GAS
        # The wallets burned gas if the trade alone needs less gas than the failed attempt had.
        attempt_gas = max_gas - WALLET_GAS if is_over_cap else failed.gas_used
        has_burned = bool(attempt_gas) and await replay(block, attempt_gas) is None
        if is_over_cap and not has_burned:
            return Cause.GAS_CAP
        is_out_of_gas = is_over_cap or (failed.state == State.REVERTED and not failed.revert)
        signers = list(wallet_orders)
        if len(signers) > 1 or not (failed.revert == SIGNATURE_ERROR or (is_out_of_gas and has_burned)):
            replay = partial(replay, failed.block_number or block, max_gas)
            for _ in range(2):  # Keep the wallets whose code alone makes the match fail, in two rounds.
                is_reproducible = signers and await replay() is None
                signers = [
                    signer for signer in signers if is_reproducible and await replay(signer) is not None
                ]
        reason, detail = (
            CancelReason.SIGNATURE_INVALID,
            "its wallet rejected the signature inside the settlement",
        )
        if has_burned:
            reason, detail = CancelReason.GAS_BURNED, "its wallet consumed the gas of the settlement"
        return [Fault(wallet_orders[signer].id, reason, detail) for signer in signers] or Cause.UNKNOWN

    async def _fetch_signer_codes(self, orders: list[SignedOrder]) -> list[Exception | None]:
        by_signer = {signed.action.signer: signed for signed in orders}
        codes = await self._chain.nodes.rpc_batch(
            [("eth_getCode", (signer, "latest")) for signer in by_signer]
        )
        for (signer, signed), code in zip(by_signer.items(), codes, strict=True):
            digest = action_digest(self._chain.separator, signed.action)
            if replies.parse_data(code) or recover_signer(digest, signed.signature) != signer:
                self._wallets.settled.setdefault(signer, 0)
            else:
                self.plain_keys.add(signer)
        return [None] * len(orders)
