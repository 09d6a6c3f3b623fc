"""Rejects queued settlements that expire while no key can sign."""

from sqlalchemy import Connection

from surefill_executor.domain import preflight_results
from surefill_executor.domain.preflight_results import Rejection
from surefill_executor.domain.states import State
from surefill_executor.journal import rows, tables

MAX_EXPIRED_CALLS = 1000


def find_expired(connection: Connection, chain_time: int) -> list[Rejection]:
    settlements = tables.settlements.c
    conditions = settlements.state == State.QUEUED, settlements.expiry < chain_time
    return list(
        map(
            preflight_results.reject_expired,
            rows.read_calls(connection, *conditions, limit=MAX_EXPIRED_CALLS),
        )
    )
