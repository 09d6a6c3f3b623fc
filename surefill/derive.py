"""Derive's signed actions and orders, and the digests that their owners sign."""

from surefill_contracts.derive.eip712 import action_digest, domain_separator
from surefill_contracts.derive.match import Action, FillDetail, Match, OrderData, TradeData
from surefill_infra.evm.values import ONE

__all__ = [
    "ONE",
    "Action",
    "FillDetail",
    "Match",
    "OrderData",
    "TradeData",
    "action_digest",
    "domain_separator",
]
