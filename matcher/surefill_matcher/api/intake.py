"""Converts an order request to a signed order, and validates it against the chain."""

from collections.abc import Mapping, Sequence
from functools import partial

from surefill_contracts.derive.eip712 import action_digest
from surefill_contracts.derive.match import TradeData
from surefill_infra.errors import Unavailable
from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import to_hex
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.domain import checks
from surefill_matcher.domain.checks import DATA_FIELD
from surefill_matcher.domain.errors import InvalidRequestError, RejectionError
from surefill_matcher.domain.markets import Market, MarketKey
from surefill_matcher.domain.orders import SignedOrder, build_order_key
from surefill_matcher.interface.wire import OrderRequest
from surefill_matcher.risk.risk_manager import RiskManager
from surefill_matcher.store import loading
from surefill_matcher.store.command_loop import CommandLoop

MAX_DATA_BYTES = 1024


async def validate_order(
    request: OrderRequest,
    markets: Mapping[MarketKey, Market],
    chain: ChainReader,
    commands: CommandLoop,
    risk_manager: RiskManager,
) -> SignedOrder:
    """Run every check that needs the chain, and return an order that is ready for `trading.place_order`."""
    action = request.action_json
    digest = action_digest(chain.separator, action)
    signed = build_signed_order(request, digest, chain.modules, markets)
    try:
        checks.check_terms(signed, markets[action.module, signed.terms.asset, signed.terms.sub_id])
        is_ecdsa = recover_signer(digest, request.signature) == action.signer
        if not is_ecdsa and not await chain.verify_wallet_signature(action.signer, digest, request.signature):
            raise InvalidRequestError("is not the signer's signature of this action", field="signature")
        state, clock = await chain.fetch_order_state(signed), chain.get_clock()
        checks.check_on_chain_state(signed, state, clock.chain)
        checks.check_not_traded(state)
        if signed.key not in commands.ledger.ids_by_key:
            checks.check_nonce_not_lost(action.nonce, commands.ledger.rollbacks, clock.wall)
        await risk_manager.check_order(signed, by_wallet=not is_ecdsa)
    except (RejectionError, Unavailable):
        # An order that was accepted once is returned again, whatever its on-chain state is now.
        # But a repost resumes a suspended order, which must therefore pass every check.
        for stored in await commands.database.read(partial(loading.read_orders, keys=[signed.key])):
            is_same = (stored.signed.action, stored.signed.signature) == (action, request.signature)
            if is_same and not (stored.is_suspended and stored.status == "open"):
                return stored.signed
        raise
    return signed


def build_signed_order(
    request: OrderRequest, digest: bytes, modules: Sequence[str], markets: Mapping[MarketKey, Market]
) -> SignedOrder:
    action, default_id = request.action_json, to_hex(digest)
    if action.module not in modules:
        raise InvalidRequestError(
            f"must be this venue's trade module, {' or '.join(modules)}", field="action_json.module"
        )
    if len(action.data) > MAX_DATA_BYTES:
        raise InvalidRequestError(
            f"is longer than {MAX_DATA_BYTES} bytes: it has {len(action.data)}", field=DATA_FIELD
        )
    try:
        terms = TradeData.decode(action.data)
    except ValueError as error:
        raise InvalidRequestError(str(error), field=DATA_FIELD) from None
    if (market := markets.get((action.module, terms.asset, terms.sub_id))) is None:
        raise InvalidRequestError(
            f"no market has asset {terms.asset} and subId {terms.sub_id} in this module", field=DATA_FIELD
        )
    if request.post_only and request.time_in_force in ("ioc", "fok"):
        raise InvalidRequestError(
            f"cannot be combined with a time_in_force of {request.time_in_force}", field="post_only"
        )
    order_id = request.order_id or default_id
    if order_id != default_id and order_id.startswith("0x") and len(order_id) == len(default_id):
        # Otherwise one trader could take the default id of another trader's next order.
        raise InvalidRequestError(
            "may have the form of a hash only if it is the action's digest", field="order_id"
        )
    return SignedOrder(
        id=order_id,
        key=build_order_key(action.owner, action.nonce),
        symbol=market.symbol,
        action=action,
        signature=request.signature,
        terms=terms,
        post_only=bool(request.post_only),
        time_in_force=request.time_in_force or "gtc",
    )
