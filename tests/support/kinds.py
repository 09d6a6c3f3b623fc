"""Requests of every settlement kind with the interface of `Trade`, so that a test can use any kind."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from surefill_contracts.compiled import load_artifact
from surefill_infra.evm.values import ONE, from_hex
from tests.support.contracts import SampleContracts
from tests.support.trades import Trade

KINDS = ("trade", "increment", "payout", "withdrawal", "match", "deposit", "transfer")

_nonces = itertools.count(1)


@dataclass(frozen=True)
class Request:
    id: str
    body: dict
    anonymous: dict
    """The body without an id, for kinds where the id is optional."""
    marker: bytes
    """Bytes that occur in every transaction with this settlement, and in no other."""
    count_fills: Callable[[], float]


class RequestFactory:
    """Deploys contracts on first use, so call `build_settings()` before mining is paused."""

    def __init__(self, net):
        self.net = net

    @cached_property
    def own(self):
        return SampleContracts.deploy(self.net)

    @cached_property
    def withdrawal_module(self):
        return self.net.add_withdrawal_module()

    def build_settings(self, file, *, batched, **extra):
        """Return executor settings that allow every kind. `extra` is passed to `SampleContracts.write`."""
        return {
            "CONTRACTS_FILE": self.own.write(file, batched=batched, **extra),
            "ACTION_MODULES": self.withdrawal_module,
        }

    def create_request(self, kind, **terms):
        """Create a request of this `kind`. For every kind, `terms` may include `expiry`."""
        if kind == "trade":
            return Trade.create_signed(self.net, **terms)
        if kind == "withdrawal":
            return self._build_withdrawal(**terms)
        call = getattr(self.own, f"build_{kind}")()
        return Request(call.id, call.body | terms, call.body | terms, call.data, call.count_fills)

    def cycle_kinds(self, first_index):
        """Yield new requests of each kind in rotation, starting at `KINDS[first_index]`."""
        return (self.create_request(KINDS[index % len(KINDS)]) for index in itertools.count(first_index))

    def _build_withdrawal(self, amount=ONE, **terms):
        net, module, nonce = self.net, self.withdrawal_module, next(_nonces)
        trader, id = net.traders[0], f"withdrawal-{nonce}"
        body = net.withdrawal(trader, module, amount, nonce=nonce, **terms)
        is_used = load_artifact("WithdrawalModule").encode_call("usedNonces", trader.address, nonce)
        signature = from_hex(body["signatures"][0])
        return Request(id, body | {"id": id}, body, signature, lambda: net.call_uint(module, is_used))
