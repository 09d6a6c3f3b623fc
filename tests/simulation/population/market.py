"""The model venue, with a margined market and wallets, and a node that takes state overrides."""

from surefill_infra.evm.values import ONE, to_hex
from tests.simulation import venue
from tests.simulation.node import Node
from tests.simulation.population.conditions import check_conditions
from tests.simulation.venue import BASE, FEE_ACCOUNT, QUOTE, Revert, get_balance_key

MARK_PRICE, MARGIN_PER_UNIT = 100 * ONE, 10
INCREMENT = ONE // 1000
_UNLIMITED = 2**200
_spot_match = venue.execute_match


class Market:
    """`execute_match` replaces the venue's. In a margined market, a balance of the base is a position."""

    def __init__(self, *, is_margined):
        self.is_margined = is_margined
        self.wallets = {}
        """By address: `honest`, `refuses` in any settlement, `refuses when mined`, or `burns when mined`."""
        self.is_simulated, self.overridden = False, ()

    def execute_match(self, state, data, timestamp):
        orders, fills, _ = venue._decode_match(data)
        for order in orders:
            behaviour = None if order.signer in self.overridden else self.wallets.get(order.signer)
            if behaviour == "refuses" or (behaviour == "refuses when mined" and not self.is_simulated):
                raise Revert("OV_InvalidSignature")
            if behaviour == "burns when mined" and not self.is_simulated:
                return venue.CallResult(gas=_UNLIMITED, changes={}, logs=[])
        taker, *makers = orders
        for maker, fill in zip(makers, fills, strict=True):
            buyer, seller = (taker, maker) if taker.terms.is_bid else (maker, taker)
            check_conditions(state, buyer.account, seller.account, fill.price, fill.amount)
        if not self.is_margined:
            return _spot_match(state, data, timestamp)
        if any(fill.amount % INCREMENT for fill in fills):
            raise Revert("DFXF_InvalidTradeIncrement")
        accounts = dict.fromkeys(order.account for order in orders)
        # Nothing is delivered, and anyone may borrow.
        credit = {
            get_balance_key(account, asset): _UNLIMITED
            for account in (*accounts, FEE_ACCOUNT)
            for asset in (BASE, QUOTE)
        }
        returned = _spot_match(state | credit, data, timestamp)
        changes = returned.changes
        for account in accounts:
            position, cash = (
                state.get(key, 0) + changes[key]
                for key in (get_balance_key(account, BASE), get_balance_key(account, QUOTE))
            )
            if cash + position * MARK_PRICE // ONE < abs(position) * MARGIN_PER_UNIT:
                raise Revert("SRM_PortfolioBelowMargin")
        return returned


class MarketNode(Node):
    def __init__(self, world, chain, market):
        super().__init__(world, chain, "node")
        self._market = market

    def handle_rpc_call(self, call):
        self._market.is_simulated = True
        try:
            return super().handle_rpc_call(call)
        finally:
            self._market.is_simulated, self._market.overridden = False, ()

    def eth_getCode(self, address, tag):
        return "0x60" if address in self._market.wallets else super().eth_getCode(address, tag)

    def eth_call(self, call, tag, overrides=()):
        if call.get("to") in self._market.wallets:
            # When called directly, every wallet accepts every signature.
            return to_hex(bytes.fromhex(call["data"][2:10]).ljust(32, b"\0"))
        self._market.overridden, self._market.is_simulated = overrides, "gasPrice" not in call
        return super().eth_call(call, tag)

    def debug_traceCall(self, call, tag, options):
        """A wallet detects mining by the gas price, and a match by its remaining gas."""
        reads = {"honest": "SLOAD", "refuses": "GAS"}.get(self._market.wallets[call["to"]], "GASPRICE")
        steps = [{"op": opcode, "gas": 1000, "depth": 1} for opcode in (reads, "RETURN")]
        return {"failed": False, "structLogs": steps}
