"""`surefill doctor`: check a deployment, running or not, and say how to fix each fault."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from surefill import terminal
from surefill.operations.connections import Connections
from surefill.operations.replies import require_reply
from surefill.operations.report import CommandError, ExitCode, Report
from surefill.operations.settings import ServiceName
from surefill.operations.web3_reads import Web3Reads
from surefill.terminal import format_count, format_duration
from surefill_executor.adapters.registry import Adapters
from surefill_executor.chain import requirements
from surefill_executor.domain.fees import GWEI
from surefill_executor.domain.routes import BatchedRoute
from surefill_executor.interface import wire
from surefill_executor.journal import rows
from surefill_executor.journal.store import find_binding_mismatch
from surefill_executor.sending import signers
from surefill_executor.settings import ExecutorSettings
from surefill_infra.db import StoreError
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.development import is_development_node
from surefill_infra.evm.native_currency import get_currency_symbol
from surefill_infra.evm.probe import probe_capabilities
from surefill_infra.evm.profile import Profile, load_profile
from surefill_infra.evm.rpc import Nodes, unwrap_reply
from surefill_infra.evm.rpc.endpoint import Endpoint, WrongChainError
from surefill_infra.evm.values import ONE

TYPICAL_GAS = 1_000_000
"""The approximate gas limit of a fill on a real venue."""
MIN_AFFORDABLE_TRANSACTIONS = 100
STALE_HEAD_S = 120


@dataclass(frozen=True)
class Check:
    result: Literal["ok", "warning", "failed", "skipped"]
    name: str
    detail: str
    mend: str | None = None
    """How to fix it."""


class Diagnosis(Report):
    checks: list[Check]

    def get_exit_code(self) -> ExitCode:
        return ExitCode.PROBLEM if any(check.result == "failed" for check in self.checks) else ExitCode.OK

    def print_text(self) -> None:
        rows: list[tuple[terminal.Span, ...]] = []
        for check in self.checks:
            rows.append((terminal.style_status(check.result), check.name, check.detail))
            rows += [("", "", (check.mend, "bold"))] if check.mend else []
        terminal.print_table((), rows)


async def run_checks(connections: Connections) -> Diagnosis:
    checks = []
    with terminal.show_progress("Checking"):
        try:
            async for check in _check_configuration(connections):
                checks.append(check)
        except Unavailable as outage:
            checks.append(Check("skipped", "chain", f"the rest needs a node: {outage}"))
            if not any(check.result == "failed" for check in checks):
                checks[-1] = Check(
                    "failed", "chain", str(outage), "Check the nodes in RPC_URL, and run this again."
                )
        checks += [check async for check in _check_services(connections)]
    return Diagnosis(checks=checks)


async def _check_configuration(connections: Connections) -> AsyncIterator[Check]:
    try:
        settings = ExecutorSettings.load()
    except SetupError as error:
        yield Check("failed", "settings", str(error), "Run this with the executor's environment or .env.")
        return
    yield Check(
        "ok", "settings", f"well formed, for {'batched' if settings.batcher_address else 'direct'} sending"
    )
    for hint in settings.find_misspelled_names():
        yield Check("warning", "settings", hint, "Correct the name.")
    all_nodes = Nodes.from_urls(settings.rpc_url, settings.send_rpc_url)
    connections.push_async_callback(all_nodes.close)
    usable = []
    for index, endpoint in enumerate(all_nodes.endpoints):
        is_reader = index < len(settings.rpc_url)
        yield (check := await _check_node(endpoint, settings.chain_id, is_reader))
        if is_reader and check.result != "failed":
            usable.append(endpoint)
            for check in await _check_capabilities(endpoint):
                yield check
    if not usable:
        raise Unavailable("no node in RPC_URL is usable")
    nodes = Nodes(usable)
    profile = await load_profile(nodes, settings)
    kind = "a development node" if profile.local else f"the {profile.stack} stack"
    yield Check(
        "ok",
        "chain",
        f"{kind}, with a depth of {profile.confirmations} and a ceiling of {profile.ceiling_gwei} gwei",
    )
    async for check in _check_contracts_and_keys(settings, nodes, profile):
        yield check
    yield await _check_store(connections, settings, nodes, profile.local)
    for check in _check_timeouts(settings, profile):
        yield check


async def _check_node(endpoint: Endpoint, chain_id: int, is_reader: bool) -> Check:
    name, started_at = endpoint.name, time.monotonic()
    try:
        endpoint.unchecked_chain_id = chain_id
        unwrap_reply(await endpoint.check_chain())
        latency = f"answers in {(time.monotonic() - started_at) * 1000:.0f} ms"
        if not is_reader:
            return Check("ok", "node", f"{name} {latency}")
        node = Nodes([endpoint])
        head = replies.parse_block(await node.rpc_call("eth_getBlockByNumber", "latest", False))
        if (age_s := time.time() - head.timestamp) > STALE_HEAD_S and not await is_development_node(node):
            detail = f"{name} is at block {head.number}, which is {format_duration(age_s)} old"
            return Check(
                "warning", "node", detail, "Let it catch up or replace it, and check this machine's clock."
            )
        return Check("ok", "node", f"{name} is on chain {chain_id} at block {head.number}, and {latency}")
    except WrongChainError as error:
        return Check(
            "failed", "chain id", f"{error}, not {chain_id}", "Correct CHAIN_ID, or use a node of that chain."
        )
    except Unavailable as outage:
        detail = f"{name}: {str(outage).removeprefix(f'{name}: ')}"
        return Check("failed", "node", detail, "Check that URL and its API key, or take it out.")


async def _check_capabilities(endpoint: Endpoint) -> list[Check]:
    """Report what the node supports and limits, with the consequence of each."""
    try:
        capabilities = await probe_capabilities(Nodes([endpoint]))
    except Unavailable as outage:
        return [Check("warning", "node", f"{endpoint.name} could not be probed: {outage}", "Run this again.")]
    checks = []
    for capability in capabilities:
        detail, consequence = f"{endpoint.name}: {capability.found}", capability.consequence
        if capability.ok:
            checks.append(Check("ok", capability.name, detail + f"; {consequence}" * bool(consequence)))
        else:
            checks.append(Check("warning", capability.name, detail, consequence))
    return checks


async def _check_contracts_and_keys(
    settings: ExecutorSettings, nodes: Nodes, profile: Profile
) -> AsyncIterator[Check]:
    adapters, batched = None, None
    try:
        batched = await requirements.fetch_batched_route(nodes, settings.batcher_address)
        adapters = Adapters(settings, profile)
        problems = [
            unmet.problem
            for unmet in await requirements.find_unmet(nodes, adapters.list_requirements(batched))
        ]
    except SetupError as error:
        problems = [str(error)]
    if problems:
        # Only the first is shown, since one wrong address fails the later checks too.
        yield Check(
            "failed", "contracts", problems[0], "Compare that setting with the deployment on this chain."
        )
    elif adapters:
        yield Check("ok", "contracts", f"it can settle {_format_settlement_kinds(settings, adapters)}")
    try:
        addresses = [key.address for key in await signers.load_signers(settings, local=profile.local)]
    except SetupError as error:
        yield Check("failed", "keys", str(error), "Give the executor a key of its own.")
        return
    reads = Web3Reads(nodes)
    price_wei = await reads.fetch_gas_price_wei()
    if price_wei > profile.ceiling_gwei * GWEI:
        detail = f"gas costs {price_wei / GWEI:g} gwei, over the ceiling of {profile.ceiling_gwei}"
        yield Check(
            "warning",
            "fees",
            detail,
            "Raise MAX_FEE_PER_GAS_GWEI, or settlements wait for the price to fall.",
        )
    for address in addresses:
        if adapters and not problems:
            yield await _check_authorisation(nodes, adapters, batched, address)
        yield _check_balance(
            address, await reads.fetch_balance_wei(address), price_wei, get_currency_symbol(settings.chain_id)
        )


def _format_settlement_kinds(settings: ExecutorSettings, adapters: Adapters) -> str:
    kinds = {
        "trades": settings.trade_module_address,
        f"actions of {format_count(len(settings.action_modules), 'module')}": settings.action_modules,
        f"calls of {', '.join(adapters.allow_list.by_name)}": adapters.allow_list,
    }
    return "; ".join(kind for kind, is_set in kinds.items() if is_set)


async def _check_authorisation(
    nodes: Nodes, adapters: Adapters, batched: BatchedRoute | None, address: str
) -> Check:
    if not (required := adapters.list_key_requirements(address, batched)):
        detail = f"only a simulation of each call shows whether {address} may make it"
        return Check("skipped", "authorisation", detail)
    for unmet in await requirements.find_unmet(nodes, required):
        call = f"{'setSender' if batched else 'setTradeExecutor'}({address}, true)"
        return Check("failed", "authorisation", unmet.problem, f"Send {call} to {unmet.contract}.")
    return Check("ok", "authorisation", f"{address} may settle")


def _check_balance(address: str, balance_wei: int, price_wei: int, currency: str) -> Check:
    affordable_count = balance_wei // (TYPICAL_GAS * max(price_wei, 1))
    balance = f"{balance_wei / ONE:,.4f} {currency}"
    detail = f"{address} has {balance}: {affordable_count:,} times 1M gas at today's price"
    if affordable_count >= MIN_AFFORDABLE_TRANSACTIONS:
        return Check("ok", "balance", detail)
    return Check("warning" if affordable_count else "failed", "balance", detail, f"Send it {currency}.")


async def _check_store(
    connections: Connections, settings: ExecutorSettings, nodes: Nodes, local: bool
) -> Check:
    try:
        url = settings.get_store_url("executor", local=local)
        if url.startswith("sqlite:///") and not await asyncio.to_thread(_check_sqlite_file, url):
            return Check("ok", "store", "there is none yet; the executor creates it")
        if (database := await connections.open_store("executor")) is None:
            return Check("ok", "store", "it has no journal of this release yet; the executor sets it up")
        header = await database.read(rows.read_header)
    except (SetupError, StoreError) as error:
        return Check(
            "failed",
            "store",
            str(error),
            "Point DATABASE_URL at a store that this machine can reach and keeps.",
        )
    if detail := find_binding_mismatch(header, settings.chain_id, settings.matching_address):
        return Check("failed", "store", detail, "Give this venue a DATABASE_URL of its own.")
    anchor = await nodes.rpc_call("eth_getBlockByNumber", hex(header.finalized_number), False)
    if anchor is None or replies.parse_block(anchor).hash != header.finalized_hash:
        detail = f"the chain lacks block {header.finalized_number}, which the store has seen finalized"
        return Check(
            "failed", "store", detail, "Let the node catch up; after a restart of Anvil, use a new store."
        )
    return Check(
        "ok",
        "store",
        f"it belongs to this chain, and has {format_count(header.settlement_seq, 'settlement')}",
    )


def _check_sqlite_file(url: str) -> bool:
    file = Path(url.removeprefix("sqlite:///")).expanduser()
    if not file.exists() and not os.access(file.parent, os.W_OK):
        raise SetupError(f"DATABASE_URL: cannot create {file}")
    return file.exists()


def _check_timeouts(settings: ExecutorSettings, profile: Profile) -> Iterator[Check]:
    """Check the order of the timeouts. EXECUTOR_TIMEOUT is exempt: the matcher adds it to its wait."""
    wait_s, deadline_s = settings.receipt_timeout_ms / 1000, settings.pending_deadline_s
    warnings = []
    if wait_s >= deadline_s:
        detail = "RECEIPT_TIMEOUT_MS reaches PENDING_DEADLINE_S, so a cancel starts while the caller waits"
        warnings.append(Check("warning", "timeouts", detail, "Raise PENDING_DEADLINE_S."))
    if settings.uncertain_after_s >= settings.force_release_after_s:
        detail = "a release could be forced before UNCERTAIN_AFTER_S has raised any alert"
        warnings.append(Check("warning", "timeouts", detail, "Raise FORCE_RELEASE_AFTER_S."))
    # `resend_s` is a block and a half, and finality takes a quarter of an hour.
    depth_s = (
        profile.confirmations * profile.resend_s / 1.5 if isinstance(profile.confirmations, int) else 900
    )
    depth, wait, deadline = map(format_duration, (depth_s, wait_s, deadline_s))
    if wait_s < depth_s:
        detail = f"the required depth takes about {depth}, so most waits will end as `timeout`"
        fix = "Raise RECEIPT_TIMEOUT_MS, or follow the event feed."
        warnings.append(Check("warning", "timeouts", detail, fix))
    yield from warnings or [
        Check("ok", "timeouts", f"in order: depth {depth}, wait {wait}, deadline {deadline}")
    ]


def _check_history(status: wire.Status) -> Iterator[Check]:
    fix = "Wait. If an alert says that the rest cannot be read, run `surefill recover`."
    for reading in status.reading_history:
        progress = f"{reading.nonces_read:,} of {reading.nonces_total:,} nonces found"
        yield Check(
            "warning", "history", f"{reading.key} has used nonces that the journal lacks: {progress}", fix
        )
    if status.history_unread and not status.reading_history:
        yield Check("warning", "history", "nothing settles until each key's no-ops are confirmed", fix)


def _check_rollback(service: ServiceName, rollback: wire.RollbackStatus) -> Check:
    count, is_matcher = rollback.held_count, service == "matcher"
    noun, state = ("order", "suspended") if is_matcher else ("settlement", "held")
    detail = (
        f"the {service}'s store {'was' if rollback.is_proven else 'may have been'} rolled back:"
        f" {rollback.cause}. {format_count(count, noun)} {'is' if count == 1 else 'are'} {state}"
    )
    advice = f"Have {'owners' if is_matcher else 'callers'} post again each {noun} that is still required."
    if not rollback.is_proven:
        advice += (
            f" If the store lost nothing, run `surefill recover --no-data-loss{' --matcher' * is_matcher}`."
        )
    return Check("warning", "rollback", detail, advice)


async def _check_services(connections: Connections) -> AsyncIterator[Check]:
    alerts = []
    try:
        status = require_reply(await (await connections.connect_executor()).status())
        alerts += status.alerts
        yield Check("ok", "executor", f"running, with {sum(status.open.values()):,} open")
        if status.paused_by:
            yield Check("warning", "executor", f"paused by {status.paused_by}", "Run `surefill resume`.")
        for check in _check_history(status):
            yield check
        if status.rollback:
            yield _check_rollback("executor", status.rollback)
        if status.dry_run:
            yield Check("warning", "executor", "it is a dry run, which settles nothing", "Unset DRY_RUN.")
    except Unavailable as outage:
        yield Check("warning", "executor", str(outage), "Start `surefill executor`, or set EXECUTOR_URL.")
    except CommandError as error:
        yield Check("failed", "executor", str(error), "Use one of the executor's OPERATOR_TOKENS.")
    try:
        _, health = await connections.connect_matcher()
        alerts += health.alerts
        yield Check(
            "ok", "matcher", f"{health.role}, with {format_count(health.reservations, 'reservation')}"
        )
        if health.rollback:
            yield _check_rollback("matcher", health.rollback)
    except Unavailable as outage:
        if connections.expects_matcher:
            yield Check(
                "warning", "matcher", str(outage), "Start `surefill matcher`, or correct MATCHER_URL."
            )
    for alert in alerts:
        if alert.name == "store_went_back" and alert.subject != "store":
            continue  # The rollback check has reported it.
        if alert.name == "lot_invalid":
            fix = "Set `lot` in MARKETS_FILE (markets.toml) to a multiple of the venue's size increment."
            yield Check("failed", "markets", f"{alert.subject}: {alert.cause}", fix)
            continue
        detail, fix = f"{alert.name} ({alert.subject}): {alert.cause}", "The runbook has its section."
        yield Check("failed" if alert.name == "foreign_chain" else "warning", "alert", detail, fix)
