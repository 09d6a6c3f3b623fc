"""Operator routes. A handler's docstring is its description in OpenAPI."""

import heapq
from functools import partial

import structlog

from surefill_executor.interface.wire import Release
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute
from surefill_matcher.api.errors import translate_rejections
from surefill_matcher.api.exchange import Exchange
from surefill_matcher.api.report_routes import IdPath, ReportApi
from surefill_matcher.domain import failures, outcomes, rollbacks
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.interface import wire
from surefill_matcher.store import recovery

log = structlog.get_logger()

MAX_LISTED_OWNERS = 1000


class OperatorApi:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def build_routes(self) -> list[HttpRoute]:
        post = partial(HttpRoute, method="POST", access=Access.OPERATOR)
        return [
            *ReportApi(lambda: self._exchange.database).build_routes(),
            HttpRoute(
                method="GET",
                path="/v1/owners",
                handler=self.list_failing_owners,
                access=Access.STAFF,
                response_model=wire.FailingOwners,
            ),
            post(
                path="/v1/reservations/{id}/release",
                handler=self.release_reservation,
                body=Release,
                response_model=Release,
            ),
            post(
                path="/v1/recover",
                handler=self.recover_without_data_loss,
                access=Access.STAFF,
                body=wire.Recover,
                response_model=wire.Recovered,
            ),
            post(
                path="/v1/markets/resume",
                handler=self.resume_market,
                body=wire.ResumeMarket,
                response_model=wire.MarketResumed,
            ),
        ]

    async def resume_market(self, request: HttpRequest) -> wire.MarketResumed:
        """End a market's halt and all of its other backoffs, and match its book again."""
        symbol = self._exchange.resolve_symbol(request.parse_body(wire.ResumeMarket).symbol)

        def apply(ledger: Ledger) -> wire.MarketResumed:
            scopes = [scope for scope in ledger.backoffs if scope.symbol == symbol]
            was_halted = ledger.backoffs.is_halted(symbol)
            failures.end_backoffs(ledger, scopes)
            return wire.MarketResumed(symbol=symbol, was_halted=was_halted, ended_backoffs=len(scopes))

        resumed = await self._exchange.require_active().run(apply)
        log.warning("market_resumed", operator=request.operator, **resumed.model_dump())
        return resumed

    async def list_failing_owners(self, request: HttpRequest) -> wire.FailingOwners:
        """List the owners whose matches have failed, by wasted gas in descending order."""
        commands = self._exchange.require_active()
        owners, now = commands.ledger.owners, commands.clock().wall
        top_owners = heapq.nlargest(
            MAX_LISTED_OWNERS,
            owners.records.items(),
            key=lambda item: (item[1].wasted_gas, item[1].failures, item[0]),
        )
        listed_owners = [
            wire.FailingOwner(
                owner_address=owner,
                failures=record.failures,
                wasted_gas=record.wasted_gas,
                reason=record.reason,
                detail=record.detail,
                failed_at=record.failed_at,
                suspended_until=record.suspended_until if record.suspended_until > now else None,
            )
            for owner, record in top_owners
        ]
        failure_counts = {reason: total.failures for reason, total in owners.totals.items()}
        return wire.FailingOwners(owners=listed_owners, failures=failure_counts, wasted_gas=owners.wasted_gas)

    async def release_reservation(self, request: HttpRequest) -> Release:
        """Cancel the amount of a reservation whose journal is lost. A fill found later is still booked."""
        id, release = request.parse_path(IdPath).id, request.parse_body(Release)
        write_off = partial(
            outcomes.write_off_orphan, id=id, operator=str(request.operator), reference=release.reference
        )
        async with translate_rejections():
            await self._exchange.require_active().run(write_off)
        return release

    async def recover_without_data_loss(self, request: HttpRequest) -> wire.Recovered:
        """Declare that the store lost no data, and resume the suspended orders and held reservations."""
        force, commands = request.parse_body(wire.Recover).force, self._exchange.require_active()
        ledger, operator = commands.ledger, request.operator or "an operator"
        if ledger.rollbacks and (rollback := ledger.rollbacks[-1]).is_proven and not force:
            raise HttpError(409, f"the rollback is proven: {rollback.cause}")
        order_count = rollbacks.count_suspended_orders(ledger)
        log.warning("no_data_loss_stated", operator=operator, force=force, order_count=order_count)
        await commands.run(rollbacks.release_reservations)
        while ledger.suspended_ids:
            await commands.run(rollbacks.resume_orders)
        # Last, so that the alert stays if this is interrupted.
        async with commands.lock_ledger():
            clear = partial(recovery.clear_rollbacks, operator=operator, force=force)
            ledger.rollbacks = await commands.database.write(clear)
        return wire.Recovered(resumed_orders=order_count)
