"""Builds a key's worker out of the parts that all keys share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from surefill_executor.chain.fee_cap import FeeCap
from surefill_executor.chain.prices import FeeEstimator
from surefill_executor.chain.receipts import ReceiptFinder
from surefill_executor.chain.requirements import Requirement
from surefill_executor.domain.history import CallDescriber
from surefill_executor.domain.routes import BatchedRoute, BatchItem
from surefill_executor.domain.settlement import Decoder
from surefill_executor.domain.tags import Tagger
from surefill_executor.domain.verdict import Timeouts
from surefill_executor.journal import rows
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal
from surefill_executor.keys.key_worker import KeyWorker
from surefill_executor.resolving.evidence_reader import EvidenceReader
from surefill_executor.resolving.resolver import Resolver
from surefill_executor.resolving.result_reader import ResultReader
from surefill_executor.resolving.timers import Timers
from surefill_executor.resolving.verdict_handler import VerdictHandler
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.dispatcher import Dispatcher
from surefill_executor.sending.epoch_manager import EpochManager
from surefill_executor.sending.failure_review import FailureReviewer
from surefill_executor.sending.gas_funding import GasFunding
from surefill_executor.sending.key_state import KeyState
from surefill_executor.sending.preflight import Preflight
from surefill_executor.sending.replacer import Replacer
from surefill_executor.sending.revert_check import RevertCheck
from surefill_executor.sending.sender import Sender
from surefill_executor.sending.signers import Signer
from surefill_executor.sending.simulation_services import SimulationServices
from surefill_executor.sending.transaction_builder import TransactionBuilder
from surefill_executor.sending.wallet import Wallet
from surefill_executor.sending.work_queue import WorkQueue
from surefill_infra.alerts import Alerts
from surefill_infra.db.leases import Fence
from surefill_infra.evm.follower import Follower
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Nodes


@dataclass(frozen=True, kw_only=True)
class WorkerFactory:
    """Holds the shared dependencies, and passes each component of a worker only those that it uses."""

    chain_id: int
    profile: Profile
    timeouts: Timeouts
    dry_run: bool
    signers: Mapping[str, Signer]
    permissions: Mapping[str, Sequence[Requirement]]
    batched: BatchedRoute | None
    tagger: Tagger
    decoder: Decoder
    describe: CallDescriber
    nodes: Nodes
    follower: Follower
    receipts: ReceiptFinder
    prices: FeeEstimator
    fee_cap: FeeCap
    simulation: SimulationServices
    journal: Journal
    gate: SigningGate
    queue: WorkQueue
    alerts: Alerts
    on_unknown_nonce: Callable[[str], None]

    def __call__(self, address: str, fence: Fence | None) -> KeyWorker:
        """Build the worker for `address`. If `fence` is None, it signs nothing."""
        key, sender, replacer, epoch_manager = KeyState(address), None, None, None
        broadcaster = Broadcaster(
            key, nodes=self.nodes, follower=self.follower, journal=self.journal, profile=self.profile
        )
        if fence:
            builder = TransactionBuilder(
                self.signers[address],
                key.epoch,
                chain_id=self.chain_id,
                tagger=self.tagger,
                nodes=self.nodes,
                profile=self.profile,
                journal=self.journal,
            )
            epoch_manager = (
                None if self.dry_run else self._build_epoch_manager(key, fence, builder, broadcaster)
            )
            sender = self._build_sender(key, fence, builder, broadcaster)
            replacer = Replacer(
                key,
                fence,
                builder=builder,
                broadcaster=broadcaster,
                fee_estimator=self.prices,
                fee_cap=self.fee_cap,
                revert_check=RevertCheck(self.simulation.simulator, self.journal, self.profile),
                journal=self.journal,
                alerts=self.alerts,
            )
        resolver = self._build_resolver(key, broadcaster, replacer)
        return KeyWorker(key, fence, broadcaster, resolver, sender, epoch_manager, self.alerts)

    def _build_epoch_manager(
        self, key: KeyState, fence: Fence, builder: TransactionBuilder, broadcaster: Broadcaster
    ) -> EpochManager:
        funding = GasFunding(
            key,
            fence,
            builder=builder,
            broadcaster=broadcaster,
            nodes=self.nodes,
            follower=self.follower,
            fee_estimator=self.prices,
            journal=self.journal,
        )
        return EpochManager(
            key,
            fence,
            builder=builder,
            broadcaster=broadcaster,
            funding=funding,
            nodes=self.nodes,
            follower=self.follower,
            fee_estimator=self.prices,
            journal=self.journal,
            alerts=self.alerts,
            on_unknown_nonce=self.on_unknown_nonce,
        )

    def _build_sender(
        self, key: KeyState, fence: Fence, builder: TransactionBuilder, broadcaster: Broadcaster
    ) -> Sender:
        wallet = Wallet(
            key,
            nodes=self.nodes,
            follower=self.follower,
            fee_estimator=self.prices,
            journal=self.journal,
            alerts=self.alerts,
            on_chain_nonce=broadcaster.record_chain_nonce,
            on_unknown_nonce=self.on_unknown_nonce,
            dry_run=self.dry_run,
        )
        reviewer = FailureReviewer(key.address, self.permissions[key.address], self.simulation, self.alerts)
        dispatcher = Dispatcher(
            key.address,
            fence,
            builder=builder,
            broadcaster=broadcaster,
            queue=self.queue,
            fee_cap=self.fee_cap,
            journal=self.journal,
            gate=self.gate,
            batched=self.batched,
            profile=self.profile,
        )
        return Sender(
            key,
            queue=self.queue,
            wallet=wallet,
            preflight=Preflight(key.address, self.simulation, reviewer, self.alerts),
            dispatcher=dispatcher,
            journal=self.journal,
            in_flight=self.simulation.in_flight,
            nodes=self.nodes,
            batched=self.batched,
            profile=self.profile,
            dry_run=self.dry_run,
        )

    def _build_resolver(self, key: KeyState, broadcaster: Broadcaster, replacer: Replacer | None) -> Resolver:
        async def read_items(ids: list[int]) -> dict[int, list[BatchItem]]:
            return await self.journal.read(rows.read_items, ids)

        timers = Timers(key, broadcaster, self.nodes, self.journal.now)
        verdict_handler = VerdictHandler(
            key,
            broadcaster=broadcaster,
            timers=timers,
            replacer=replacer,
            journal=self.journal,
            timeouts=self.timeouts,
            alerts=self.alerts,
        )
        return Resolver(
            key,
            evidence=EvidenceReader(
                key.address, self.chain_id, self.nodes, self.follower, self.receipts, read_items
            ),
            results=ResultReader(
                self.nodes, self.follower, self.journal.database, self.simulation.gas_limits
            ),
            timers=timers,
            verdict_handler=verdict_handler,
            broadcaster=broadcaster,
            follower=self.follower,
            journal=self.journal,
            gate=self.gate,
            decoder=self.decoder,
            describe=self.describe,
            timeouts=self.timeouts,
            alerts=self.alerts,
        )
