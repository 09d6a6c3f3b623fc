"""Pure decision functions: verdicts, fee bumps, packing and error classification."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surefill_contracts.batcher import Version
from surefill_contracts.decoder import Decoder
from surefill_executor.domain import fees, tags
from surefill_executor.domain.call import Policy, StoredCall
from surefill_executor.domain.evidence import Evidence, Inclusion, NonceUse, NonceUser, Receipt
from surefill_executor.domain.results import NotRun
from surefill_executor.domain.routes import BatchedRoute, BatchItem
from surefill_executor.domain.send_errors import SendAction, classify_send_error
from surefill_executor.domain.settlement import MAX_REQUEUES, Settlement, apply_result
from surefill_executor.domain.transaction import Attempt, Transaction
from surefill_executor.domain.verdict import (
    Adopt,
    Cancel,
    ElapsedTimes,
    ForceRelease,
    Mined,
    NonceTaken,
    Reprice,
    Resend,
    Timeouts,
    Wait,
    decide_verdict,
)
from surefill_executor.interface.wire import Reason, State
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.transaction import Fees

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

TIMEOUTS = Timeouts(resend_s=3, uncertain_s=30, deadline_s=1800, force_s=3600)
HEAD = Block(number=10, hash="head", parent_hash="", timestamp=1000, gas_limit=10**8, base_fee_wei=50)
TRANSACTION = Transaction(
    id=1,
    sender="key",
    nonce=7,
    target="venue",
    batcher_version=None,
    gas=1,
    cost_gwei=1,
    expiry=10**6,
    since=1000,
    since_block=5,
    offer="new",
    attempts=(Attempt("new", "settle", Fees(110, 11), 0), Attempt("old", "settle", Fees(100, 10), 0)),
)


def build_receipt(tx_hash, *, canonical=True, is_confirmed=True):
    return Receipt(
        inclusion=Inclusion(tx_hash, 9, "block"),
        succeeded=True,
        canonical=canonical,
        is_confirmed=is_confirmed,
    )


def build_nonce_user(tx_hash, *, is_confirmed=True, is_our_call=False):
    return NonceUser(
        use=NonceUse(sender="key", nonce=7, inclusion=Inclusion(tx_hash, 9, "block")),
        is_confirmed=is_confirmed,
        has_same_call=is_our_call,
    )


def build_evidence(*receipts, is_nonce_used=True, nonce_user=None):
    return Evidence(head=HEAD, nonce_used=is_nonce_used, receipts=receipts, user=nonce_user)


@pytest.mark.parametrize(
    ("changes", "evidence", "elapsed", "verdict"),
    [
        ({}, build_evidence(build_receipt("new", canonical=False), build_receipt("old")), {}, Mined),
        ({}, build_evidence(build_receipt("old"), is_nonce_used=False), {}, Mined),
        ({"released_at": -9000}, build_evidence(build_receipt("old")), {"untraced_s": 9000}, Mined),
        ({}, build_evidence(build_receipt("new", is_confirmed=False)), {"idle_s": 99}, Wait),
        ({}, build_evidence(nonce_user=build_nonce_user("other", is_our_call=True)), {}, Adopt),
        ({}, build_evidence(nonce_user=build_nonce_user("other")), {}, NonceTaken),
        ({}, build_evidence(nonce_user=build_nonce_user("other", is_confirmed=False)), {}, Wait),
        ({}, build_evidence(nonce_user=build_nonce_user("old")), {}, Wait),
        ({}, build_evidence(), {"untraced_s": 10**6}, Wait),
        ({}, None, {"no_response_s": 10**6}, Wait),
        ({}, build_evidence(is_nonce_used=False), {"idle_s": 1}, Wait),
        ({}, build_evidence(is_nonce_used=False), {"idle_s": 3}, Resend),
        ({}, build_evidence(is_nonce_used=False), {"skipped_block_count": 3}, Reprice),
        ({"cancel": Reason.CANCELLED}, build_evidence(is_nonce_used=False), {}, Cancel),
        ({"expiry": 999}, build_evidence(is_nonce_used=False), {}, Cancel),
        ({"since": -800}, build_evidence(is_nonce_used=False), {}, Cancel),
        ({"released_at": -2600}, None, {"no_response_s": 3600}, ForceRelease),
        ({"released_at": -2600}, build_evidence(), {"untraced_s": 3600}, ForceRelease),
        ({"released_at": 900}, None, {"no_response_s": 9000}, Wait),
        ({"released_at": -9000}, None, {"no_response_s": 3599}, Wait),
        (
            {"released_at": -9000},
            build_evidence(nonce_user=build_nonce_user("old")),
            {"untraced_s": 9000},
            Wait,
        ),
    ],
)
def test_the_verdict_follows_the_evidence(changes, evidence, elapsed, verdict):
    assert (
        type(
            decide_verdict(
                TRANSACTION._replace(**changes), evidence, ElapsedTimes(now=1000, **elapsed), TIMEOUTS
            )
        )
        is verdict
    )


def test_a_used_nonce_with_an_unknown_user_becomes_uncertain_after_the_timeout():
    verdicts = [
        decide_verdict(TRANSACTION, build_evidence(), ElapsedTimes(now=1000, unexplained_s=s), TIMEOUTS)
        for s in (29, 30)
    ]
    assert [verdict.uncertain for verdict in verdicts] == [False, True]


def test_an_unexecuted_item_is_requeued_a_bounded_number_of_times_and_never_after_a_release():
    settlement = pending = Settlement(1, "id", 0, State.PENDING, transaction_id=1)
    states = [
        (settlement := apply_result(settlement, NotRun(), Decoder())).state for _ in range(MAX_REQUEUES + 1)
    ]
    assert states == [State.QUEUED] * MAX_REQUEUES + [State.REJECTED]
    assert (
        apply_result(pending._replace(reported=State.REVERTED), NotRun(), Decoder()).state is State.REJECTED
    )


@seeded
@given(
    st.integers(0, 10**12),
    st.integers(0, 10**12),
    st.integers(0, 10**12),
    st.integers(1, 10**12),
    st.booleans(),
)
def test_a_replacement_is_10_percent_higher_and_exceeds_the_ceiling_only_when_forced(
    a, b, base, ceiling, must
):
    old = Fees(max(a, b), min(a, b))
    new = fees.compute_replacement_fees(
        [old], fees.compute_market_fees(base, a, ceiling), ceiling, may_exceed_ceiling=must
    )
    if new is None:
        assert not must and max(old.max_fee_wei * 11, old.max_fee_wei * 10 + 10) > ceiling * 10
        return
    assert new.max_fee_wei * 10 >= old.max_fee_wei * 11 and new.tip_wei * 10 >= old.tip_wei * 11
    assert new.tip_wei <= new.max_fee_wei <= max(ceiling, old.max_fee_wei * 11 // 10 + 1 if must else 0)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 40_000), st.integers(1, 5_000_000)), max_size=40),
    st.sampled_from(Version),
)
def test_packing_keeps_every_settlement_in_order_and_within_the_limits(shapes, version):
    route = BatchedRoute("batcher", version)
    items = [
        BatchItem(
            StoredCall(n, 1, 0, bytes(12), bytes(32), Policy(), "0x" + "11" * 20, 0, b"\x01" * size),
            gas,
        )
        for n, (size, gas) in enumerate(shapes)
    ]
    batches = list(route.pack_items(items, max_gas=2**24, max_bytes=95_000))
    assert [item for batch in batches for item in batch] == items
    for batch in batches:
        assert route.compute_gas_limit(batch) <= 2**24
        trailer_size = tags.TAG_BYTES * len(batch) + tags.SUFFIX_BYTES
        assert len(route.build_payload(batch).data) + trailer_size + 200 <= 95_000


def test_each_recorded_node_error_maps_to_the_expected_action(shared_data):
    steps = {
        SendAction.KNOWN: "already_known",
        SendAction.WATCH: "nonce_too_low sync_timeout",
        SendAction.RAISE_TIP: "underpriced",
        SendAction.REPRICE: "replacement_underpriced fee_cap_below_base_fee",
        SendAction.SHRINK_WINDOW: "pool_full delegated_limit",
        SendAction.FUND: "insufficient_funds",
        SendAction.CANCEL: "oversized gas_limit intrinsic_gas rpc_fee_cap",
    }
    expected = {condition: step for step, conditions in steps.items() for condition in conditions.split()}
    misclassified = Counter()
    for error in json.loads((shared_data / "node-errors.json").read_text()):
        step, text = expected.get(error["condition"], SendAction.RETRY), error["message"]
        if "too far" in text or "too distant" in text:
            step = SendAction.SHRINK_WINDOW
        if text == "request body too large":
            step = SendAction.RETRY  # The RPC batch is too large, not a transaction in it.
        if classify_send_error(text) is not step:
            misclassified[text, classify_send_error(text)] += 1
    assert not misclassified
    assert classify_send_error("a text that no node has said yet") is SendAction.RETRY
