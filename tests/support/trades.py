"""Trades whose outcome can be read from the chain."""

import itertools
from dataclasses import dataclass

from surefill.devnet import Devnet
from surefill_contracts.derive.match import Action
from surefill_infra.evm.values import ONE, from_hex

_nonces = itertools.count(1_000_000)


@dataclass(frozen=True)
class Trade:
    """A fill of one unit between two new orders of ten, so that the venue would accept a duplicate."""

    net: Devnet
    id: str
    taker: Action
    anonymous: dict
    """The request as a deployed caller sends it, with no id."""

    @classmethod
    def create_signed(cls, net, *, buyer=0, seller=1, **order_terms):
        nonce = next(_nonces)
        terms = {"nonce": nonce, "price": 100 * ONE, "amount": 10 * ONE, **order_terms}
        taker = net.sign_order(net.traders[buyer], is_bid=True, **terms)
        maker = net.sign_order(net.traders[seller], is_bid=False, **terms)
        return cls(net, f"trade-{nonce}", taker[0], net.request(taker, [maker], ONE))

    @property
    def body(self):
        return {**self.anonymous, "id": self.id}

    @property
    def marker(self):
        """Bytes that occur in every transaction with this trade, and in no other."""
        return from_hex(self.anonymous["signatures"][0])

    def count_fills(self):
        """Return how many times the trade has settled on chain."""
        return self.net.filled(self.taker.owner, self.taker.nonce) / ONE
