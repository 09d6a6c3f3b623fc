"""The trading operations, independent of HTTP routing. Each raises `HttpError` or `Unavailable`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from surefill_infra.db import Database
from surefill_infra.errors import Unavailable
from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import to_hex
from surefill_infra.http import HttpError
from surefill_matcher.api import intake
from surefill_matcher.api.errors import to_http_error, to_item_refusal
from surefill_matcher.api.pacing import Pacer
from surefill_matcher.api.streams import Streams
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.domain import cancellation, market_changes, replacement, trading
from surefill_matcher.domain.checks import check_expiry_unit
from surefill_matcher.domain.errors import InvalidRequestError, NotFoundError, RejectionError
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.markets import Market
from surefill_matcher.domain.orders import CancelReason, Order, SignedOrder, build_order_key
from surefill_matcher.interface import messages, wire
from surefill_matcher.read_model import views
from surefill_matcher.risk.risk_manager import RiskManager
from surefill_matcher.store import loading
from surefill_matcher.store.command_loop import CommandLoop

T = TypeVar("T")

MAX_CANCEL_ALL_TTL_S = 600


@dataclass(slots=True)
class _Command(Generic[T]):
    """A request whose signatures have been verified."""

    apply: Callable[[Ledger], T]
    orders_to_load: tuple[SignedOrder, ...] = ()
    bulk_cancel_owners: tuple[str, ...] = ()
    """Their cancels may need more commits, which the response waits for."""


class Exchange:
    def __init__(self, markets: Mapping[str, Market], chain: ChainReader, database: Database) -> None:
        self.chain, self.database = chain, database
        self.streams, self.pacer = Streams(), Pacer()
        self.commands: CommandLoop | None = None
        """None on a standby."""
        self.risk_manager: RiskManager
        """Set with `commands`."""
        self.set_markets(markets)

    def set_markets(self, markets: Mapping[str, Market]) -> None:
        self.markets = markets
        self._by_asset = {market.key: market for market in markets.values()}
        self._symbols = {symbol.upper(): symbol for symbol in markets}

    def require_active(self) -> CommandLoop:
        if self.commands is None or self.commands.stopped.done():
            raise Unavailable(self.database.failure or "this matcher is not the active one")
        return self.commands

    def resolve_symbol(self, symbol: str | None) -> str:
        """Return the listed spelling of `symbol`, which may be None if there is only one market."""
        if symbol is None and len(self.markets) == 1:
            return next(iter(self.markets))
        if symbol is None:
            raise HttpError(400, "is required; /v1/markets lists them", field="symbol")
        if symbol.upper() not in self._symbols:
            raise HttpError(404, "is not a market; /v1/markets lists them", field="symbol")
        return self._symbols[symbol.upper()]

    async def place_order(self, request: wire.OrderRequest) -> wire.Order:
        return (await self._execute_command(self._prepare_place(request))).order

    async def cancel_orders(self, request: wire.CancelRequest) -> wire.Cancelled:
        return await self._execute_command(self._prepare_cancel(request))

    async def replace_order(self, request: wire.ReplaceRequest) -> wire.Replaced:
        return await self._execute_command(self._prepare_replace(request))

    async def execute_batch(self, request: wire.BatchRequest) -> wire.BatchResult:
        return await self._execute_command(self._prepare_batch(request))

    async def require_owner(self, owner: str, digest: bytes, signature: bytes, field: str) -> None:
        if not await self.chain.verify_owner_signature(owner, digest, signature):
            raise HttpError(403, "is not the owner's, nor that of one of its session keys", field=field)

    async def _execute_command(self, preparation: Awaitable[_Command[T]]) -> T:
        with self.pacer.trading:
            try:
                command, commands = await preparation, self.require_active()
                result = await commands.run(command.apply, *command.orders_to_load)
                if command.bulk_cancel_owners:
                    await commands.finish_cancels(*command.bulk_cancel_owners)
                return result
            except RejectionError as rejection:
                raise to_http_error(rejection) from None

    async def _prepare_place(self, request: wire.OrderRequest) -> _Command[wire.Placed]:
        markets = self.markets
        signed = await intake.validate_order(
            request, self._by_asset, self.chain, self.require_active(), self.risk_manager
        )

        def apply(ledger: Ledger) -> wire.Placed:
            market_changes.recheck_terms(ledger, signed, markets)
            return wire.construct_trusted(
                wire.Placed, order=views.build_order(trading.place_order(ledger, signed))
            )

        return _Command(apply, (signed,))

    async def _prepare_cancel(self, request: wire.CancelRequest) -> _Command[wire.Cancelled]:
        if request.all:
            return await self._prepare_cancel_all(request)
        order = await self._authorize_cancel(request.owner_address, request.nonce, request.signature)

        def apply(ledger: Ledger) -> wire.Cancelled:
            was_open = _get_current_order(ledger, order, "nonce").status == "open"
            cancelled_order = cancellation.cancel_order(ledger, order.id, CancelReason.REQUESTED)
            return wire.Cancelled(cancelled=int(was_open), order=views.build_order(cancelled_order))

        return _Command(apply, (order.signed,))

    async def _prepare_cancel_all(self, request: wire.CancelRequest) -> _Command[wire.Cancelled]:
        self.require_active()
        owner, expiry = request.owner_address, request.expiry or 0
        symbol = request.symbol and self.resolve_symbol(request.symbol)
        digest = messages.hash_cancel_all(self.chain.separator, owner, request.nonce, expiry, request.symbol)
        await self.require_owner(owner, digest, request.signature, "signature")

        def apply(ledger: Ledger) -> wire.Cancelled:
            check_expires_within(expiry, MAX_CANCEL_ALL_TTL_S, ledger.clock.wall, "expiry")
            cancelled_count = cancellation.cancel_all(ledger, owner, to_hex(digest), expiry, symbol)
            return wire.Cancelled(cancelled=cancelled_count, order=None)

        return _Command(apply, bulk_cancel_owners=(owner,))

    async def _prepare_replace(self, request: wire.ReplaceRequest) -> _Command[wire.Replaced]:
        owner = request.action_json.owner
        old_order = await self._authorize_cancel(
            owner, request.cancel_nonce, request.cancel_signature, "cancel_"
        )
        markets = self.markets
        signed = await intake.validate_order(
            request, self._by_asset, self.chain, self.require_active(), self.risk_manager
        )

        def apply(ledger: Ledger) -> wire.Replaced:
            market_changes.recheck_terms(ledger, signed, markets)
            replaced, placed = replacement.replace_order(
                ledger, _get_current_order(ledger, old_order, "cancel_nonce"), signed
            )
            return wire.construct_trusted(
                wire.Replaced, order=views.build_order(placed), replaced=views.build_order(replaced)
            )

        return _Command(apply, (old_order.signed, signed))

    async def _prepare_batch(self, request: wire.BatchRequest) -> _Command[wire.BatchResult]:
        self.require_active()
        cancels, replaces, orders = await asyncio.gather(
            asyncio.gather(*(_prepare_batch_item(self._prepare_cancel, item) for item in request.cancels)),
            asyncio.gather(*(_prepare_batch_item(self._prepare_replace, item) for item in request.replaces)),
            asyncio.gather(*(_prepare_batch_item(self._prepare_place, item) for item in request.orders)),
        )

        def apply(ledger: Ledger) -> wire.BatchResult:
            return wire.BatchResult(
                cancels=[command.apply(ledger) for command in cancels],
                replaces=[command.apply(ledger) for command in replaces],
                orders=[command.apply(ledger) for command in orders],
            )

        orders_to_load = tuple(
            signed for item in (*cancels, *replaces, *orders) for signed in item.orders_to_load
        )
        return _Command(
            apply, orders_to_load, tuple(owner for item in cancels for owner in item.bulk_cancel_owners)
        )

    async def _authorize_cancel(self, owner: str, nonce: int, signature: bytes, prefix: str = "") -> Order:
        """Return the order that a signed cancel names. An ECDSA signature needs no node to verify."""
        ledger, key = self.require_active().ledger, build_order_key(owner, nonce)
        order = ledger.orders.get(ledger.ids_by_key.get(key, "")) or await self._find_stored_order(key)
        digest = messages.hash_cancel(self.chain.separator, owner, nonce)
        signers = (owner, order.signed.action.signer) if order else (owner,)
        if recover_signer(digest, signature) not in signers:
            for signer in dict.fromkeys(signers):
                if await self.chain.verify_wallet_signature(signer, digest, signature):
                    break
            else:
                # An unauthorized caller gets the same response whether or not the order exists.
                if order or not await self.chain.verify_owner_signature(owner, digest, signature):
                    raise HttpError(
                        403, "is not that of the order's owner or signer", field=f"{prefix}signature"
                    )
        if order is None:
            raise NotFoundError("belongs to no order of this owner", field=f"{prefix}nonce")
        return order

    async def _find_stored_order(self, key: str) -> Order | None:
        return next(iter(await self.database.read(partial(loading.read_orders, keys=[key]))), None)


def check_expires_within(expiry: int, max_ttl_s: int, now: float, field: str) -> None:
    check_expiry_unit(expiry, field)
    if not now < expiry <= now + max_ttl_s:
        raise InvalidRequestError(
            f"must lie within the next {max_ttl_s} s: it is {expiry}, and now is {now:.0f}", field=field
        )


def _get_current_order(ledger: Ledger, order: Order, field: str) -> Order:
    if order.id not in ledger.orders:
        raise NotFoundError("belongs to no order of this owner", field=field)
    return ledger.orders[order.id]


async def _prepare_batch_item(prepare: Callable[[T], Awaitable[_Command[Any]]], request: T) -> _Command[Any]:
    """Prepare one batch item. Its rejection becomes its result, and does not affect the other items."""
    try:
        command = await prepare(request)
    except (HttpError, RejectionError, Unavailable) as error:
        item_refusal = to_item_refusal(error)
        return _Command(lambda _: item_refusal)

    def apply(ledger: Ledger) -> Any:
        try:
            return command.apply(ledger)
        except RejectionError as rejection:
            return to_item_refusal(rejection)

    return _Command(apply, command.orders_to_load, command.bulk_cancel_owners)
