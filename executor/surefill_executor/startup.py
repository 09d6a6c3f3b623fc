"""The executor without its sockets: the checks at start, the running loops, and a clean stop."""

import asyncio
import contextlib
import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import structlog

from surefill_executor.adapters.recovered import describe_call
from surefill_executor.adapters.registry import Adapters
from surefill_executor.chain import requirements
from surefill_executor.chain.data_costs import DataCosts
from surefill_executor.chain.fee_cap import FeeCap
from surefill_executor.chain.prices import FeeEstimator
from surefill_executor.chain.receipts import ReceiptFinder
from surefill_executor.chain.requirements import Requirement
from surefill_executor.chain.simulator import Simulator
from surefill_executor.domain.gas_limits import GasLimits
from surefill_executor.domain.limits import InFlightLimits
from surefill_executor.domain.routes import BatchedRoute, get_signed_route
from surefill_executor.domain.settlement import Change
from surefill_executor.domain.states import SIGNED, State
from surefill_executor.domain.tags import Tagger
from surefill_executor.domain.verdict import Timeouts
from surefill_executor.intake.admission import Admission
from surefill_executor.journal import holds, key_histories, rows, store, tables
from surefill_executor.journal.in_flight import read_signed_calls
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal
from surefill_executor.keys.key_leases import KeyLeases
from surefill_executor.keys.worker_factory import WorkerFactory
from surefill_executor.manual_resolution.resolver import ManualResolver
from surefill_executor.monitoring.monitor import Monitor
from surefill_executor.monitoring.stall_detector import StallDetector
from surefill_executor.publishing.event_cache import EventCache
from surefill_executor.resolving.finalizer import Finalizer
from surefill_executor.resolving.history_reader import HistoryReader
from surefill_executor.resolving.stale_holds import StaleHoldMonitor
from surefill_executor.sending import signers
from surefill_executor.sending.pending_calls import PendingCalls
from surefill_executor.sending.signers import Signer
from surefill_executor.sending.simulation_services import SimulationServices
from surefill_executor.sending.work_queue import WorkQueue
from surefill_executor.settings import ExecutorSettings
from surefill_infra.alerts import Alerts
from surefill_infra.db import Database
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm.development import is_automining
from surefill_infra.evm.development_miner import DevelopmentMiner
from surefill_infra.evm.finality import fetch_finalized_block
from surefill_infra.evm.follower import Follower, ForeignChainError
from surefill_infra.evm.heads import HeadReader
from surefill_infra.evm.profile import Profile, load_profile
from surefill_infra.evm.rpc import Nodes
from surefill_infra.tasks import cancel_tasks, run_with_backoff

log = structlog.get_logger()

_MINED_OUTCOMES = {State.SUCCESS: True, State.REVERTED: False}

DEVELOPMENT_OPEN_TIMEOUT_S = 5


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The configuration derived from the settings and verified on chain. It survives a store rollback."""

    settings: ExecutorSettings
    profile: Profile
    adapters: Adapters
    batched: BatchedRoute | None
    signers: Mapping[str, Signer]
    permissions: Mapping[str, Sequence[Requirement]]


@dataclass(frozen=True, kw_only=True)
class Executor:
    """The parts that routes are built from."""

    journal: Journal
    event_cache: EventCache
    nodes: Nodes
    admission: Admission
    key_leases: KeyLeases
    history: HistoryReader
    manual_resolver: ManualResolver
    monitor: Monitor


async def check_setup(settings: ExecutorSettings, nodes: Nodes) -> Setup:
    """Verify `settings` against the chain, and raise `SetupError` on a mismatch."""
    await nodes.verify_chain_id(settings.chain_id)
    try:
        profile = await load_profile(nodes, settings)
    except Unavailable as error:
        raise SetupError(f"RPC_URL: no node answers ({error})") from None
    signers_by_address = {
        signer.address: signer for signer in await signers.load_signers(settings, local=profile.local)
    }
    adapters = Adapters(settings, profile)
    batched = await requirements.fetch_batched_route(nodes, settings.batcher_address)
    shared_requirements = adapters.list_requirements(batched)
    requirements_by_key = {
        address: adapters.list_key_requirements(address, batched) for address in signers_by_address
    }
    await requirements.check_requirements(
        nodes, list(chain(shared_requirements, *requirements_by_key.values()))
    )
    if not settings.wait_for_receipt:
        log.warning(
            "setting_ignored", cause="WAIT_FOR_RECEIPT is false, but the executor always waits for it"
        )
    permissions = {
        address: [
            requirement for requirement in (*key_requirements, *shared_requirements) if requirement.permits
        ]
        for address, key_requirements in requirements_by_key.items()
    }
    return Setup(
        settings=settings,
        profile=profile,
        adapters=adapters,
        batched=batched,
        signers=signers_by_address,
        permissions=permissions,
    )


@contextlib.asynccontextmanager
async def run_executor(setup: Setup, nodes: Nodes, alerts: Alerts) -> AsyncIterator[Executor]:
    """Open the journal and run the background loops. Raise `SetupError` if the store is another chain's."""
    settings, profile, instance = setup.settings, setup.profile, f"instance {secrets.token_hex(6)}"
    async with contextlib.AsyncExitStack() as stack:
        journal = await stack.enter_async_context(_open_journal(setup, nodes))
        header, gate = await journal.read(rows.read_header), SigningGate(instance)
        follower = Follower(nodes, profile, (header.finalized_number, header.finalized_hash), alerts)
        finalizer = Finalizer(
            journal=journal,
            gate=gate,
            nodes=nodes,
            follower=follower,
            alerts=alerts,
            lower_head_s=profile.lower_head_s,
        )
        prices, tagger = FeeEstimator(nodes, profile), Tagger(profile.accepts_access_lists)
        describe = partial(describe_call, setup.adapters.allow_list, setup.adapters.venue)
        history = HistoryReader(
            journal=journal,
            nodes=nodes,
            follower=follower,
            alerts=alerts,
            chain_id=settings.chain_id,
            describe=describe,
        )
        queue = WorkQueue(journal, gate)
        worker_factory = WorkerFactory(
            chain_id=settings.chain_id,
            profile=profile,
            timeouts=build_timeouts(settings, profile),
            dry_run=settings.dry_run,
            signers=setup.signers,
            permissions=setup.permissions,
            batched=setup.batched,
            tagger=tagger,
            describe=describe,
            decoder=setup.adapters.decoder,
            nodes=nodes,
            follower=follower,
            receipts=ReceiptFinder(nodes, follower),
            prices=prices,
            fee_cap=FeeCap(nodes, settings.chain_id, profile),
            simulation=await _build_simulation_services(setup, nodes, journal, queue, tagger),
            journal=journal,
            gate=gate,
            queue=queue,
            alerts=alerts,
            on_unknown_nonce=history.report_unknown_nonce,
        )
        key_leases: KeyLeases = KeyLeases(
            instance, list(setup.signers), worker_factory, journal=journal, gate=gate, follower=follower
        )
        monitor = Monitor(
            settings,
            profile,
            journal=journal,
            nodes=nodes,
            follower=follower,
            key_leases=key_leases,
            history=history,
            alerts=alerts,
        )
        try:
            await finalizer.verify_blocks(await follower.refresh_view())
        except ForeignChainError as error:
            raise SetupError(
                f"DATABASE_URL: {error}; if it is a restarted Anvil, start with a new store"
            ) from None
        if not settings.dry_run:
            await journal.write(key_histories.register_keys, setup.signers)
            await journal.write(holds.mark_opened)
        history.on_progress = key_leases.wake_resolver
        stack.push_async_callback(key_leases.stop)
        await key_leases.renew_leases()
        loops: dict[str, Callable[[], Awaitable[None]]] = {
            "follower": follower.step,
            "feed": journal.feed.poll_store,
            "leases": key_leases.step,
            "history": history.step,
            "stale holds": StaleHoldMonitor(journal, follower, alerts).step,
            "finalizer": finalizer.step,
            "monitor": monitor.step,
            "stalls": StallDetector(
                journal, gate, follower, key_leases, alerts, settings.stalled_after_s
            ).step,
        }
        if profile.local:
            loops["development node"] = DevelopmentMiner(nodes, follower).step
        tasks = [asyncio.create_task(run_with_backoff(name, step, alerts)) for name, step in loops.items()]
        stack.push_async_callback(cancel_tasks, *tasks)
        if profile.local and profile.confirmations == 1:
            await _wait_for_epochs(journal, nodes)
        yield Executor(
            journal=journal,
            event_cache=EventCache(journal),
            nodes=nodes,
            admission=Admission(journal, gate, instance, settings.max_queued, key_leases.prefetch_call),
            key_leases=key_leases,
            history=history,
            manual_resolver=ManualResolver(journal, follower, finalizer, key_leases),
            monitor=monitor,
        )
        await cancel_tasks(*tasks)
        await key_leases.release_leases()


async def _wait_for_epochs(journal: Journal, nodes: Nodes) -> None:
    """Let an automining node confirm the opening no-ops, before a test can pause it or take a snapshot."""
    with contextlib.suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(DEVELOPMENT_OPEN_TIMEOUT_S):
            is_due = await is_automining(nodes)
            while is_due and (await journal.read(rows.read_header)).history_unread:  # noqa: ASYNC110
                await asyncio.sleep(0.01)


def build_timeouts(settings: ExecutorSettings, profile: Profile) -> Timeouts:
    return Timeouts(
        resend_s=profile.resend_s,
        uncertain_s=settings.uncertain_after_s,
        deadline_s=settings.pending_deadline_s,
        force_s=settings.force_release_after_s,
    )


@contextlib.asynccontextmanager
async def _open_journal(setup: Setup, nodes: Nodes) -> AsyncIterator[Journal]:
    settings = setup.settings
    async with contextlib.AsyncExitStack() as stack:
        if settings.dry_run:
            # A dry run rejects everything, which must not consume an id in the real journal.
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/dry-run.db"
        else:
            url = settings.get_store_url("executor", local=setup.profile.local)
        database = await Database.open(url, tables.SCHEMA, on_stale=store.handle_rollback)
        stack.push_async_callback(database.close)
        finalized = await fetch_finalized_block(nodes, await HeadReader(nodes).fetch_head())
        journal = await Journal.bind(database, settings.chain_id, settings.matching_address, finalized)
        stack.callback(journal.feed.close)
        yield journal


async def _build_simulation_services(
    setup: Setup, nodes: Nodes, journal: Journal, queue: WorkQueue, tagger: Tagger
) -> SimulationServices:
    gas_limits = GasLimits()
    return SimulationServices(
        nodes=nodes,
        simulator=Simulator(nodes, tagger),
        data_costs=DataCosts(nodes, setup.profile),
        gas_limits=gas_limits,
        pending_calls=PendingCalls(journal, nodes, gas_limits, setup.batched),
        in_flight=await _track_in_flight(journal),
        failures=queue.failures,
        unaffordable_gas=queue.unaffordable_gas,
        batched=setup.batched,
        decoder=setup.adapters.decoder,
    )


async def _track_in_flight(journal: Journal) -> InFlightLimits:
    """Return limits that start with the signed calls, and drop each call once it is no longer signed."""
    in_flight = InFlightLimits()
    for transaction, items in await journal.read(read_signed_calls):
        route = get_signed_route(transaction.target, transaction.batcher_version)
        for item in items:
            in_flight.add_call(item.call, route.get_caller(transaction.sender))

    def remove_resolved_calls(changes: Sequence[Change]) -> None:
        for change in changes:
            if (state := change.settlement.state) not in SIGNED and change.type != State.QUEUED:
                in_flight.remove_call(change.settlement.seq, succeeded=_MINED_OUTCOMES.get(state))

    journal.feed.listeners.append(remove_resolved_calls)
    return in_flight
