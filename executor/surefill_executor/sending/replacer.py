"""Signs replacement attempts for stored transactions: a fee bump, or a cancel."""

from collections.abc import Sequence

import structlog

from surefill_executor.chain.fee_cap import FeeCap
from surefill_executor.chain.prices import FeeEstimator
from surefill_executor.domain import fees
from surefill_executor.domain.history import MAX_NONCE_GAP
from surefill_executor.domain.send_errors import SendAction, classify_send_error, parse_min_tip_wei
from surefill_executor.domain.states import Reason, State
from surefill_executor.domain.tags import Reservation
from surefill_executor.domain.transaction import Transaction
from surefill_executor.journal import budgets, epoch_records, in_flight, rows, signing, tables
from surefill_executor.journal.store import Journal
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.key_state import KeyState
from surefill_executor.sending.revert_check import RevertCheck
from surefill_executor.sending.transaction_builder import TransactionBuilder
from surefill_infra.alerts import Alerts
from surefill_infra.db.leases import Fence
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.transaction import Fees

log = structlog.get_logger()

MAX_INSPECTED_CALLS = 1000


class Replacer:
    def __init__(
        self,
        key: KeyState,
        fence: Fence,
        *,
        builder: TransactionBuilder,
        broadcaster: Broadcaster,
        fee_estimator: FeeEstimator,
        fee_cap: FeeCap,
        revert_check: RevertCheck,
        journal: Journal,
        alerts: Alerts,
    ) -> None:
        self._key, self._fence, self._builder, self._broadcaster = key, fence, builder, broadcaster
        self._fee_estimator = fee_estimator
        self._fee_cap = fee_cap
        self._journal = journal
        self._alerts = alerts
        self._revert_check = revert_check
        self._signed_formats: dict[int, tuple[int, bool]] = {}

    async def replace_transactions(
        self, transactions: Sequence[Transaction], head: Block
    ) -> list[Transaction]:
        """Cancel those with `cancel` set, and reprice the rest. Return those that were not replaced."""
        at_ceiling: list[Transaction] = []
        over_budget: list[Transaction] = []
        if transactions:
            await self._record_broadcast_failure(first := transactions[0], head)
            market_fees = await self._fee_estimator.estimate_fees(head)
            if not first.cancel and first.nonce == self._key.chain_nonce:
                reason = await self._revert_check.find_cancel_reason(first, head, market_fees)
                transactions = [first._replace(cancel=reason), *transactions[1:]]
            prices = [(t, self._compute_fees(t, market_fees, head)) for t in transactions]
            at_ceiling = [t for t, price in prices if not price]
            priced = [(t, price) for t, price in prices if price]
            priced, over_budget = await self._apply_budgets(priced, market_fees, head)
            await self._send_replacements(priced, head)
        subject, problem = f"{self._key.address} pending", "{} transactions wait at {}"
        for name, stopped, setting in (
            ("fee_ceiling", at_ceiling, "MAX_FEE_PER_GAS_GWEI"),
            ("gas_budget", over_budget, "max_gas_wei_per_hour"),
        ):
            self._alerts.update_alert(
                name, subject, problem.format(len(stopped), setting) if stopped else None
            )
        return at_ceiling + over_budget

    async def _apply_budgets(
        self, priced: list[tuple[Transaction, Fees]], market_fees: Fees, head: Block
    ) -> tuple[list[tuple[Transaction, Fees]], list[Transaction]]:
        """Return the replacements to sign, and the transactions whose bump a gas budget prevents.

        Such a transaction is cancelled if it would block a call that has no budget.
        """
        repriced = [(t, price) for t, price in priced if not t.cancel]
        items = await self._journal.read(rows.read_items, [t.id for t, _ in repriced], with_data=False)
        budgeted = [
            (t.id, items[t.id], price.max_fee_wei)
            for t, price in repriced
            if any(item.call.policy.gas_budget_wei for item in items[t.id])
        ]
        if not budgeted or not (stopped := await self._journal.write(budgets.raise_reservations, budgeted)):
            return priced, []
        last_nonce = await self._find_last_blocking_nonce()
        replacements, waiting = [], []
        for transaction, price in priced:
            if transaction.id not in stopped:
                replacements.append((transaction, price))
            elif transaction.nonce <= last_nonce:
                cancelled = transaction._replace(cancel=Reason.GAS_BUDGET)
                replacements.append((cancelled, self._compute_fees(cancelled, market_fees, head) or price))
            else:
                waiting.append(transaction)
        return replacements, waiting

    async def _find_last_blocking_nonce(self) -> int:
        """Return the highest nonce that must be used before each call without a budget can mine, or -1."""
        key = self._key
        signed = await self._journal.read(in_flight.read_signed_calls, key.address)
        last_nonce = max((transaction.nonce for transaction, _ in signed), default=-1)
        if last_nonce + 1 >= min(key.epoch.confirmed_limit, (key.chain_nonce or 0) + key.window):
            is_queued = tables.settlements.c.state == State.QUEUED
            queued = await self._journal.read(rows.read_calls, is_queued, limit=MAX_INSPECTED_CALLS)
            if not all(call.policy.gas_budget_wei for call in queued):
                return last_nonce
        unbudgeted = (t for t, items in signed if not all(item.call.policy.gas_budget_wei for item in items))
        return max((transaction.nonce for transaction in unbudgeted), default=-1)

    async def fill_nonce_gap(self, lowest: Transaction, head: Block) -> None:
        """Send a no-op at an unused nonce below `lowest`, as after a reorg removes a foreign transaction."""
        if (nonce := self._key.chain_nonce) is None or nonce >= lowest.nonce:
            return
        if lowest.nonce - nonce > MAX_NONCE_GAP:
            self._key.pending_cause = f"the node has nonce {nonce} as unused, far below our {lowest.nonce}"
            return
        if await self._journal.read(signing.find_unowned_nonces, self._key.address, range(nonce, nonce + 1)):
            reservations = {nonce: Reservation(self._key.epoch.id, nonce + 1)}
            drafts = await self._builder.draft_no_ops(
                reservations, await self._fee_estimator.estimate_fees(head), head
            )
            self._broadcaster.enqueue_drafts(
                await self._journal.write(epoch_records.store_no_ops, self._fence, drafts)
            )

    async def _record_broadcast_failure(self, transaction: Transaction, head: Block) -> None:
        """Update the tag format, fee cap and minimum tip, so that later transactions are not blocked too."""
        if (state := self._broadcaster.find_state(transaction)) is None:
            return
        # Once the opening no-op is confirmed, the chain has shown which format it accepts.
        may_change_format = self._builder.tagger.uses_access_list and not self._key.epoch.confirmed_limit
        if state.action is SendAction.USE_TRAILER and may_change_format:
            log.warning("access_lists_refused", key=self._key.address, cause=state.error_message)
            self._builder.tagger.uses_access_list = False
        price = transaction.current_attempt.fees
        self._fee_cap.record_send_error(state.error_message, transaction.gas * price.max_fee_wei)
        is_skipped = (
            state.is_accepted and state.resend_count and price.max_fee_wei >= (head.base_fee_wei or 0)
        )
        if state.action is SendAction.RAISE_TIP or (is_skipped and transaction.is_broadcastable):
            await self._fee_estimator.raise_min_tip(
                fees.get_max_tip_wei([price]), parse_min_tip_wei(state.error_message), head
            )

    def _compute_fees(self, transaction: Transaction, market_fees: Fees, head: Block) -> Fees | None:
        previous = [attempt.fees for attempt in transaction.attempts]
        ceiling_wei = self._fee_estimator.ceiling_wei
        if not transaction.is_broadcastable:
            return fees.compute_replacement_fees(previous, market_fees, ceiling_wei, may_exceed_ceiling=True)
        state, base_fee_wei = self._broadcaster.find_state(transaction), head.base_fee_wei
        error_message, tip_wei = state.error_message if state else "", fees.get_max_tip_wei(previous)
        is_malformed = classify_send_error(error_message) in (SendAction.CANCEL, SendAction.USE_TRAILER)
        if is_malformed and transaction.current_attempt.fees.max_fee_wei >= (base_fee_wei or 0):
            return (
                transaction.current_attempt.fees
            )  # No pool holds the rejected attempt, so there is none to outbid.
        if classify_send_error(error_message) is SendAction.RAISE_TIP:
            return fees.compute_fees_after_rejection(
                tip_wei, parse_min_tip_wei(error_message), market_fees, base_fee_wei, ceiling_wei
            )
        if classify_send_error(
            error_message
        ) is SendAction.REPRICE and transaction.current_attempt.fees.max_fee_wei >= (base_fee_wei or 0):
            # A pool may require a 10% bump of the effective gas price, which a small tip reaches slowly.
            guess_wei = fees.estimate_min_tip_wei(tip_wei, base_fee_wei, ceiling_wei)
            market_fees = fees.compute_market_fees(
                base_fee_wei, max(guess_wei, fees.get_max_tip_wei([market_fees])), ceiling_wei
            )
        return fees.compute_replacement_fees(previous, market_fees, ceiling_wei)

    async def _send_replacements(self, priced: Sequence[tuple[Transaction, Fees]], head: Block) -> None:
        builder = self._builder
        no_op_gas = await builder.estimate_no_op_gas(head) if any(t.cancel for t, _ in priced) else 0
        # At an unchanged price, a transaction is signed again only once for each gas limit and tag format.
        signed_format, previous_formats = (no_op_gas, builder.tagger.uses_access_list), self._signed_formats
        formats = {t.id: signed_format for t, price in priced if price == t.current_attempt.fees}
        if not (
            priced := [
                (t, price)
                for t, price in priced
                if t.id not in formats or previous_formats.get(t.id) != signed_format
            ]
        ):
            return
        items_by_id = await self._journal.read(rows.read_items, [t.id for t, _ in priced])
        signed = await builder.sign_attempts(
            [
                builder.build_no_op(t.nonce, price, no_op_gas, t.reservation)
                if t.cancel
                else builder.build_call(t.nonce, t.route, items_by_id[t.id], price, t.reservation, t.gas)
                for t, price in priced
            ],
            ["cancel" if t.cancel else "settle" for t, _ in priced],
        )
        replacements = [(t, attempt) for (t, _), attempt in zip(priced, signed, strict=False)]
        for nonce, replacement in (
            await self._journal.write(signing.store_replacements, self._fence, replacements)
        ).items():
            assert replacement.raw
            self._broadcaster.enqueue_attempt(nonce, replacement.attempt.hash, replacement.raw)
        if len(signed) == len(priced):
            self._signed_formats = formats
