"""Builds and signs one key's transactions. They must be committed before they are broadcast."""

from collections.abc import Sequence
from typing import Literal

from surefill_executor.chain.data_costs import DataCosts
from surefill_executor.chain.transfer_gas import estimate_transfer_gas
from surefill_executor.domain import routes
from surefill_executor.domain.call import NO_EXPIRY
from surefill_executor.domain.epochs import Epoch
from surefill_executor.domain.fees import GWEI
from surefill_executor.domain.routes import BatchItem, PackedTransaction, Route
from surefill_executor.domain.states import Reason
from surefill_executor.domain.tags import Reservation, Tag, TaggedInput, Tagger
from surefill_executor.domain.transaction import Attempt, SignedAttempt, Transaction
from surefill_executor.journal import queries
from surefill_executor.journal.signing import Draft
from surefill_executor.journal.store import Journal
from surefill_executor.sending import signers
from surefill_executor.sending.signers import Signer
from surefill_infra.errors import Unavailable
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Nodes
from surefill_infra.evm.transaction import Fees, UnsignedTransaction


class TransactionBuilder:
    def __init__(
        self,
        signer: Signer,
        epoch: Epoch,
        *,
        chain_id: int,
        tagger: Tagger,
        nodes: Nodes,
        profile: Profile,
        journal: Journal,
    ) -> None:
        self._signer, self._epoch, self._chain_id, self.tagger = signer, epoch, chain_id, tagger
        self._nodes, self._profile, self._journal = nodes, profile, journal
        self._data_costs = DataCosts(nodes, profile)

    async def draft_calls(
        self, packed: Sequence[PackedTransaction], nonce: int, fees: Fees, head: Block
    ) -> list[Draft]:
        """Sign a transaction for each of `packed`, from `nonce` on. A throttled signer returns fewer."""
        nonces, backlog_count = range(nonce, nonce + len(packed)), 0
        if nonces.stop > self._epoch.confirmed_limit:
            raise Unavailable(
                f"nonce {nonces[-1]} is not below the confirmed limit {self._epoch.confirmed_limit}"
            )
        if nonces.stop == self._epoch.confirmed_limit:
            queued_count = await self._journal.read(queries.count_queued_per_key, self._journal.now())
            backlog_count = max(0, queued_count // len(packed[0][1]) - len(packed))
        reservations = self._epoch.reserve_for_calls(nonces, backlog_count)
        unsigned = [
            self.build_call(nonce, route, items, fees, reservation)
            for nonce, (route, items), reservation in zip(nonces, packed, reservations, strict=True)
        ]
        signed = await self.sign_attempts(unsigned, ["settle"] * len(unsigned))
        drafts = []
        for (route, items), fields, reservation, signed_attempt in zip(
            packed, unsigned, reservations, signed, strict=False
        ):
            transaction = self._build_transaction(fields, reservation, signed_attempt, head)._replace(
                batcher_version=route.batcher_version,
                cost_gwei=-(-routes.compute_max_cost_wei(route, items, fees.max_fee_wei) // GWEI),
                expiry=min(item.call.expiry for item in items),
            )
            drafts.append(Draft(transaction, items, signed_attempt))
        return drafts

    async def draft_no_ops(
        self, reservations: dict[int, Reservation], fees: Fees, head: Block, to: str = "", value: int = 0
    ) -> list[Draft]:
        """Sign a transaction with no items at each nonce of `reservations`. A throttled signer returns fewer.

        By default it transfers nothing to the key itself. Its replacements always do.
        """
        gas = await self.estimate_no_op_gas(head, to)
        _, data_fee_wei = (await self._data_costs.get_price(self._signer.address)).compute_cost(b"", gas)
        cost_gwei = -(-(gas * fees.max_fee_wei + data_fee_wei + value) // GWEI)
        unsigned = [
            self.build_no_op(n, fees, gas, reservation, to, value) for n, reservation in reservations.items()
        ]
        signed = await self.sign_attempts(unsigned, ["cancel"] * len(unsigned))
        drafts = []
        for fields, signed_attempt in zip(unsigned, signed, strict=False):
            transaction = self._build_transaction(fields, reservations[fields.nonce], signed_attempt, head)
            drafts.append(
                Draft(transaction._replace(cost_gwei=cost_gwei, cancel=Reason.REORG), (), signed_attempt)
            )
        return drafts

    async def estimate_no_op_gas(self, head: Block, to: str = "") -> int:
        sender = self._signer.address
        return await estimate_transfer_gas(self._nodes, self._profile, sender, to or sender, head)

    def build_call(
        self,
        nonce: int,
        route: Route,
        items: Sequence[BatchItem],
        fees: Fees,
        reservation: Reservation | None,
        min_gas: int = 0,
    ) -> UnsignedTransaction:
        to, data, value = route.build_payload(items)
        tag = Tag([item.call.tag for item in items], reservation)
        tagged = route.tag_input(data, tag, nonce, self.tagger)
        return self._build_unsigned(
            nonce, to, tagged, value, max(min_gas, route.compute_gas_limit(items)), fees
        )

    def build_no_op(
        self, nonce: int, fees: Fees, gas: int, reservation: Reservation | None, to: str = "", value: int = 0
    ) -> UnsignedTransaction:
        tagged = self.tagger.tag_input(b"", Tag([], reservation), nonce) if reservation else TaggedInput(b"")
        return self._build_unsigned(nonce, to or self._signer.address, tagged, value, gas, fees)

    async def sign_attempts(
        self, transactions: Sequence[UnsignedTransaction], kinds: Sequence[Literal["settle", "cancel"]]
    ) -> list[SignedAttempt]:
        """Sign `transactions`, or only a prefix of them if the signer is throttled."""
        signed = await signers.sign_transactions(self._signer, transactions)
        return [
            SignedAttempt(Attempt(tx_hash, kind, fields.fees, self._journal.now()), raw)
            for fields, kind, (tx_hash, raw) in zip(transactions, kinds, signed, strict=False)
        ]

    def _build_transaction(
        self,
        fields: UnsignedTransaction,
        reservation: Reservation,
        signed_attempt: SignedAttempt,
        head: Block,
    ) -> Transaction:
        return Transaction(
            id=0,
            sender=self._signer.address,
            nonce=fields.nonce,
            target=str(fields.to),
            batcher_version=None,
            gas=fields.gas,
            cost_gwei=0,
            expiry=NO_EXPIRY,
            since=max(signed_attempt.attempt.signed_at, head.timestamp),
            since_block=head.number,
            offer=signed_attempt.attempt.hash,
            epoch=reservation.epoch,
            nonce_limit=reservation.nonce_limit,
        )

    def _build_unsigned(
        self, nonce: int, to: str, tagged: TaggedInput, value: int, gas: int, fees: Fees
    ) -> UnsignedTransaction:
        return UnsignedTransaction(
            chain_id=self._chain_id,
            nonce=nonce,
            to=to,
            data=tagged.data,
            access_list=tagged.access_list,
            value=value,
            gas=gas,
            fees=fees,
        )
