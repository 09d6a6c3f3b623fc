"""Shows that the checks can fail: removes one guard at a time, and finds a seed that detects it.

python -m tests.simulation.mutants [NAME...]

Each mutant edits the text of some functions, in memory. It fails if that text is no longer there.
"""

import contextlib
import inspect
import pkgutil
import sys
import textwrap
import types

from tests.simulation.plan import RANDOM_FAULTS
from tests.simulation.runner import pin_hash_seed, run_seeds

SEEDS = range(600)

_CALLS = {"calls": 3, "orders": 0, "deadline_s": 15}
_HIDDEN_CALLS = {"batcher_version": None, "calls": 6, "keys": 1}
_ORDERS = {"calls": 0, "orders": 4, "has_sample_calls": False, "deadline_s": 15}


class Mutant:
    """`edits` are triples: a function's path, a piece of its source, and the replacement.

    `plan_overrides` is applied to each seed's plan, so that few seeds are needed to reach the guard.
    """

    def __init__(self, plan_overrides, *edits):
        self.plan_overrides, self._edits = (
            plan_overrides,
            list(zip(edits[::3], edits[1::3], edits[2::3], strict=True)),
        )

    @contextlib.contextmanager
    def apply(self):
        with contextlib.ExitStack() as stack:
            for name, old, new in self._edits:
                function = inspect.unwrap(pkgutil.resolve_name(f"surefill_{name}"))
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _compile_edited(function, old, new)
            yield len(self._edits)


def _compile_edited(function, old, new):
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source, f"{function.__qualname__} no longer contains `{old}`"
    constants = compile(source.replace(old, new), "mutant", "exec").co_consts
    return next(c for c in constants if isinstance(c, types.CodeType) and c.co_name == function.__name__)


def _focus_on_faults(*frequent_faults, workload=_CALLS, **fields):
    has_rollbacks = not {"restore", "lost_store", "failover"}.isdisjoint(frequent_faults)
    shared = {"shared_stores": True} if "failover" in frequent_faults else {}
    return workload | {"frequent_faults": frequent_faults, "has_rollbacks": has_rollbacks} | shared | fields


def _focus_on_corruptions(*kinds, **fields):
    return _focus_on_faults("corrupt_response", corruptions=kinds, **fields)


_DETECT_ROLLBACK = "infra.db.watermark:Watermark.detect_rollback"

MUTANTS = {
    # Promises 1 to 7.
    "write_before_send": Mutant(
        {},
        "executor.sending.dispatcher:Dispatcher.dispatch_items",
        "count, excluded = await",
        "self._broadcaster.enqueue_drafts(drafts); count, excluded = await",
    ),
    "all_hashes_watched": Mutant(
        _focus_on_faults("fee_spike", "operator_race"),
        *(
            "executor.resolving.evidence_reader:EvidenceReader._find_receipts",
            "in t.attempts",
            "in t.attempts[:1]",
        ),
    ),
    "nonce_user_found": Mutant(
        _focus_on_faults("missing_receipts", batcher_version=None),
        "executor.domain.verdict:decide_verdict",
        "if (user := evidence.user) is None:",
        "from surefill_executor.domain.evidence import Inclusion, NonceUse;"
        " at = Inclusion(evidence.head.hash, evidence.head.number, evidence.head.hash);"
        " guess = NonceUse(sender=transaction.sender, nonce=transaction.nonce, inclusion=at,"
        " by_authorization=True)\n"
        "    if not (user := evidence.user or NonceUser(use=guess, is_confirmed=True, has_same_call=False)):",
    ),
    "tombstone": Mutant(
        _focus_on_faults(calls=12, faults=0, rates=dict.fromkeys(RANDOM_FAULTS, 0) | {"lost_http": 0.4}),
        "executor.journal.submissions:store_submissions",
        "writer = _SubmissionWriter(",
        "unit.connection.execute(tables.settlements.update().where(_settlements.reason == Reason.TOMBSTONE,"
        " _settlements.id.in_([new.id for submission in submissions for new in submission.settlements]))"
        ".values(id=_settlements.id + ' (forgotten)')); writer = _SubmissionWriter(",
    ),
    "settlement_compare_and_set": Mutant(
        _focus_on_faults("operator"),
        *("executor.journal.signing:_check_signable", "settlement.version != call.version", "False"),
    ),
    "transaction_compare_and_set": Mutant(
        _focus_on_faults("operator_race"),
        *("executor.journal.unit_of_work:UnitOfWork.find_unchanged_ids", " if read[id] == version", ""),
    ),
    "proving_event": Mutant(
        _focus_on_faults("contract_failure", "congestion", has_sample_calls=True),
        *("executor.domain.results:is_proven", "proof is None", "True"),
    ),
    "limit_compared_with_ample_gas": Mutant(
        _focus_on_faults(has_sample_calls=True, calls=8),
        *(
            "executor.domain.simulation:Passed.has_same_effect",
            "self._get_effect() == other._get_effect()",
            "True",
        ),
    ),
    "simulated_with_fees": Mutant(
        _focus_on_faults(has_sample_calls=True, calls=8),
        *("executor.chain.simulator:Simulator._build_request", ", **encode_fees(environment.fees)", ""),
    ),
    "calldata_unchanged": Mutant(
        _focus_on_faults(has_sample_calls=True, calls=8, batcher_version=None),
        *(
            "executor.domain.tags:Tagger.tag_for_simulation",
            "self.tag_input(data,",
            "self.tag_input(data + id_hash,",
        ),
    ),
    "rejected_only_if_it_fails_alone": Mutant(
        _focus_on_faults("congestion", has_sample_calls=True, calls=12),
        "executor.sending.failure_review:FailureReviewer._build_probes",
        "[probe, *(each for message in earlier for each in (message, probe))]",
        "[*earlier, probe]",
        *("executor.sending.failure_review:FailureReviewer._run_probes", "response[::2]", "response[-1:]"),
    ),
    # Promise 8.
    "no_signing_while_history_is_unread": Mutant(
        _focus_on_faults("restore", "lost_store", keys=2),
        *(
            "executor.journal.signing_gate:SigningGate.find_block_cause",
            "if header.history_unread",
            "if False",
        ),
    ),
    "history_recorded": Mutant(
        _focus_on_faults("restore", "lost_store"),
        "executor.resolving.history_reader:HistoryReader._store_uses",
        *("recovery.record_lost_transactions(unit, uses, self._describe_call)", "pass"),
    ),
    "calls_below_the_confirmed_limit": Mutant(
        _focus_on_faults("lost_store", "eviction", "congestion", **_HIDDEN_CALLS, idle_reserved_nonces=1),
        "executor.sending.epoch_manager:EpochManager._set_confirmed_limit",
        *("epoch.confirmed_limit = nonce_limit", "epoch.confirmed_limit = nonce_limit and nonce_limit + 100"),
    ),
    "earlier_epochs_fenced": Mutant(
        _focus_on_faults("restore", "lagging_node", "eviction", **_HIDDEN_CALLS),
        *("executor.journal.epoch_records:read_progress", "max(limit or 0 for limit in limits)", "0"),
    ),
    "epochs_read_from_the_chain_fenced": Mutant(
        _focus_on_faults("lost_store", "lagging_node", "eviction", **_HIDDEN_CALLS),
        *(
            "executor.journal.epoch_records:record_epoch",
            "(epoch, nonce_limit) = unit.connection, reservation",
            "epoch, nonce_limit = unit.connection, reservation[0], 0",
        ),
    ),
    "doubted_epochs_not_closed": Mutant(
        _focus_on_faults("restore", "lagging_node", "eviction", **_HIDDEN_CALLS),
        *(
            "executor.journal.epoch_records:take_over_key",
            "not key_histories.is_unread(unit.connection, sender)",
            "True",
        ),
    ),
    "repeat_claims_recovered": Mutant(
        _focus_on_faults("restore", "lost_store"),
        *(
            "executor.journal.submissions:_SubmissionWriter._find_recovered",
            "not self._recovered_calls",
            "True",
        ),
    ),
    "unsigned_held": Mutant(
        _focus_on_faults("restore", "empty_wallet"),
        *(
            "executor.journal.holds:mark_rolled_back",
            "unit.record_change(mark_held_as_stale(settlement))",
            "pass",
        ),
    ),
    "no_cancel_while_history_is_unread": Mutant(
        _focus_on_faults(
            "lost_store", calls=12, faults=5, cancel_delay_s=4, keys=1, executors=1, confirmations=3
        ),
        *("executor.journal.commands:cancel_settlement", "unit.header.history_unread", "False"),
    ),
    "no_withdrawal_while_history_is_unread": Mutant(
        _focus_on_faults("restore", "lost_store", "congestion"),
        *("executor.journal.commands:withdraw_settlements", "unit.header.history_unread", "False"),
    ),
    "requeued_work_held": Mutant(
        _focus_on_faults("restore", "gas_surge", batcher_version=2),
        *("executor.domain.settlement:apply_result", "if settlement.unconfirmed else", "if False else"),
    ),
    "stale_by_location": Mutant(
        _focus_on_faults("restore", workload=_ORDERS, rollback_signals=("location",)),
        *(_DETECT_ROLLBACK, "row.location != row.found_at", "False"),
    ),
    "stale_by_commits": Mutant(
        _focus_on_faults(
            "restore", workload=_ORDERS, rollback_signals=("commits",), shared_stores=False, executors=1
        ),
        *(_DETECT_ROLLBACK, "row.commits < self._engine.read_recorded_commits()", "False"),
    ),
    "stale_by_heartbeat": Mutant(
        _focus_on_faults("restore", workload=_ORDERS, rollback_signals=("heartbeat",)),
        *(_DETECT_ROLLBACK, "idle_s > STALE_AFTER_S", "False"),
    ),
    "failover_noticed": Mutant(
        _focus_on_faults("failover"),
        *("infra.db.watermark:_find_lost_commit", "if is_lost else", "if False else"),
    ),
    "restored_orders_suspended": Mutant(
        _focus_on_faults("restore", "failover", workload=_ORDERS),
        *("matcher.store.recovery:suspend_orders", ".where(could_trade)", ".where(False)"),
    ),
    "restored_reservations_not_posted": Mutant(
        _focus_on_faults("restore", "failover", workload=_ORDERS),
        *("matcher.store.recovery:suspend_orders", "restored=True", "restored=False"),
    ),
    "matcher_notices_another_journal": Mutant(
        _focus_on_faults("restore", "lost_store", workload=_ORDERS),
        *(
            "matcher.domain.outcomes:mark_journal_lost",
            "is_current_epoch := epoch == ledger.journal.epoch",
            "is_current_epoch := False",
        ),
    ),
    "orphans_posted_again": Mutant(
        _focus_on_faults("lost_store", "empty_wallet", workload=_ORDERS),
        *("matcher.domain.outcomes:adopt_orphans", "for orphan in orphans:", "for orphan in ():"),
    ),
    # Promise 9.
    "nonce_stepped_over_only_when_found": Mutant(
        _focus_on_corruptions("huge_nonce", "higher_nonce"),
        *(
            "executor.sending.wallet:Wallet._compute_allowance",
            "if chain_nonce > nonce:",
            "if not (nonce := max(nonce, chain_nonce)) + 1:",
        ),
    ),
    "executor_doubts_a_head": Mutant(
        _focus_on_corruptions("next_year", "tiny_gas_limit"),
        *("infra.evm.heads:HeadReader._accept_if_valid", "if not is_expected and", "if False and"),
    ),
    "matcher_doubts_a_head": Mutant(
        _focus_on_corruptions("next_year", workload=_ORDERS),
        *(
            "matcher.chain.reader:ChainReader.fetch_head",
            "await self._heads.fetch_head()",
            "replies.parse_block(await self.nodes.rpc_call('eth_getBlockByNumber', 'latest', False))",
        ),
    ),
    "finalized_read_twice": Mutant(
        _focus_on_corruptions("other_finalized", "higher_finalized"),
        *(
            "infra.evm.finality:fetch_tagged_block",
            "first, second = await",
            "if first := await _fetch_tag_once(nodes, tag): return first\n    first, second = await",
        ),
    ),
    "bare_revert_simulated_again": Mutant(
        _focus_on_corruptions("bare_revert", unsupported=("eth_simulateV1",), batcher_version=None),
        "executor.sending.failure_review:FailureReviewer._run_probes",
        "runs[seq][key] = response[::2] if isinstance(response, list) else [response]",
        "from surefill_executor.domain.simulation import Failed; runs[seq][key] = [Failed(b'')]",
    ),
    "blame_read_twice": Mutant(
        _focus_on_corruptions("zero_state", "huge_state", workload=_ORDERS)
        | {"frequent_faults": ("corrupt_response", "withdrawal", "gas_surge")},
        *(
            "matcher.risk.validator:Validator.find_faults",
            "unless=operator.not_",
            "unless=lambda faults: True",
        ),
    ),
    "clock_step_ignored": Mutant(
        _focus_on_faults("clock_step", "congestion"),
        *(
            "infra.db.clock:Clock.synchronize",
            "now = time.monotonic()",
            "now = time.monotonic(); self._offset = database_time - now",
        ),
    ),
    "clock_read_again_at_start": Mutant(
        _focus_on_faults(
            "clock_step",
            "crash",
            "empty_wallet",
            calls=8,
            faults=14,
            shared_stores=False,
            executors=1,
            keys=1,
        ),
        *("infra.db.database:Database._read_clock", "self._read_only or", "True or"),
    ),
    "matcher_uses_the_store_clock": Mutant(
        _focus_on_faults("clock_step", workload=_ORDERS),
        *("matcher.chain.reader:ChainReader.get_clock", "self.now()", "time.time()"),
    ),
}


def detect_mutant(mutant):
    """Search for a seed that fails only with `mutant`. Return whether one exists, and a description."""
    with (
        contextlib.closing(run_seeds(SEEDS, plan_overrides=mutant.plan_overrides)) as mutated,
        mutant.apply(),
    ):
        # An exception may only mean that the edit no longer matches the code.
        failures = ((seed, w.failure) for seed, w in mutated if w.failure and "Traceback" not in w.failure)
        seed, failure = next(failures, (None, None))
    if not failure:
        return False, "no seed breaks a promise"
    [(_, baseline)] = run_seeds([seed], plan_overrides=mutant.plan_overrides)
    if baseline.failure:
        return False, f"seed {seed} fails with the guard too: {baseline.failure}"
    return True, f"seed {seed}: {failure}"


def main():
    pin_hash_seed()
    is_proven = True
    for name in sys.argv[1:] or MUTANTS:
        is_caught, finding = detect_mutant(MUTANTS[name])
        is_proven &= is_caught
        print(f"{name}: {'' if is_caught else 'NOT CAUGHT: '}{finding}", flush=True)
    sys.exit(not is_proven)


if __name__ == "__main__":
    main()
