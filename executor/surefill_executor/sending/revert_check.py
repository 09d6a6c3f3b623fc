"""Detects that a signed transaction would now revert. A private relay never includes such a transaction."""

from operator import not_

from surefill_executor.chain.simulator import Environment, Simulator
from surefill_executor.domain.sequences import Message
from surefill_executor.domain.simulation import BatchReverted, Failed
from surefill_executor.domain.states import Reason
from surefill_executor.domain.transaction import Transaction
from surefill_executor.journal import rows
from surefill_executor.journal.store import Journal
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.double_read import fetch_twice
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.transaction import Fees


class RevertCheck:
    def __init__(self, simulator: Simulator, journal: Journal, profile: Profile) -> None:
        self._simulator, self._journal, self._profile = simulator, journal, profile
        self._checked_head = ""

    async def find_cancel_reason(self, transaction: Transaction, head: Block, fees: Fees) -> Reason | None:
        """Return why `transaction`, whose nonce is next at `head`, should be cancelled, if it should."""
        if head.hash == self._checked_head or fees.max_fee_wei < (head.base_fee_wei or 0):
            return None
        self._checked_head = head.hash
        if not (items := (await self._journal.read(rows.read_items, [transaction.id]))[transaction.id]):
            return None
        message = Message(transaction.sender, transaction.route, items)
        max_gas = self._profile.get_max_gas(head)
        environment = Environment(head=head, fees=fees, max_gas=max_gas, sender=transaction.sender)
        # A cancel is irreversible, so a second simulation must confirm the failure.
        _, reason = await fetch_twice(lambda: self._simulate_message(message, environment), unless=not_)
        return reason

    async def _simulate_message(self, message: Message, environment: Environment) -> Reason | None:
        [results] = await self._simulator.run_sequences([[message]], environment)
        if not isinstance(results, list) or not all(isinstance(r, Failed | BatchReverted) for r in results):
            return None
        is_out_of_gas = any(isinstance(result, Failed) and result.is_out_of_gas for result in results)
        return Reason.NOT_RUN if is_out_of_gas else Reason.SIMULATION
