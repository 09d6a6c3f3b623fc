"""Estimates a rollup's calldata charge, which is made outside the EVM and so is in no simulation.

Arbitrum deducts it from the gas limit. An OP Stack chain deducts it from the balance, as its pool checks.
Since Isthmus, that pool also counts an operator fee, which is linear in the gas limit.
"""

import hashlib
import math
import time
import zlib
from dataclasses import astuple, dataclass

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies, words
from surefill_infra.evm.double_read import fetch_twice
from surefill_infra.evm.profile import OP_GAS_PRICE_ORACLE, Profile
from surefill_infra.evm.rpc import Nodes, RpcError
from surefill_infra.evm.values import keccak, to_hex

GAS_PRICE_TTL_S = 15
FEE_PRICE_TTL_S = 300
"""Applies if calldata costs no gas. A stale fee matters only to a wallet that is nearly empty."""
ENVELOPE_BYTES = 150
"""A transaction's own fields and signature, or an item's key in a batch. They do not compress."""

_SAMPLE = hashlib.shake_128(b"does not compress").digest(1024)
_NO_CONTRACT = "0x" + "00" * 18 + "dead"
_SAMPLE_GAS = 21_000 + 16 * len(_SAMPLE)
_MAX_SAMPLE_GAS = (21_000 + 40 * len(_SAMPLE)) * 11 // 10
"""The EVM's own floor for calldata (EIP-7623), and the error that an estimate may have."""
_GET_L1_FEE = keccak(b"getL1Fee(bytes)")[:4] + words.encode_tuple([words.encode_bytes(_SAMPLE)])
_GET_OPERATOR_FEE = keccak(b"getOperatorFee(uint256)")[:4]
_MEGAGAS = 10**6


@dataclass(frozen=True, slots=True)
class DataPrice:
    """`gas` and `fee_wei` are for each compressed byte."""

    gas: int = 0
    fee_wei: int = 0
    operator_constant_wei: int = 0
    operator_wei_per_megagas: int = 0
    transaction_gas: int = 0
    """The gas that every transaction needs beyond the usual 21,000, as on zkSync."""

    def compute_cost(self, data: bytes, gas_limit: int) -> tuple[int, int]:
        """Return the gas and the fee in wei to reserve for `data`, with a 50% margin for a price increase."""
        # Compressing is slow. The fee only has to be in the wallet, so an upper bound is enough for it.
        size = (len(zlib.compress(data, 1) if self.gas else data) + ENVELOPE_BYTES) * 3 // 2
        operator_fee_wei = self.operator_constant_wei + self.operator_wei_per_megagas * gas_limit // _MEGAGAS
        return self.gas * size + self.transaction_gas, self.fee_wei * size + operator_fee_wei * 3 // 2


class DataCosts:
    def __init__(self, nodes: Nodes, profile: Profile) -> None:
        self._nodes, self._profile = nodes, profile
        self._price, self._expires_at = DataPrice(), -math.inf

    async def get_price(self, sender: str) -> DataPrice:
        """Return the cached or a new price.

        If the fetch fails on Arbitrum, raise `Unavailable`: signing needs it.
        """
        if time.monotonic() < self._expires_at:
            return self._price
        try:
            # A higher price can get a call rejected as too large, so a doubled one is fetched again.
            first, second = await fetch_twice(lambda: self._fetch_price(sender), unless=self._is_plausible)
            price = DataPrice(*map(min, astuple(first), astuple(second)))
        except Unavailable:
            if self._profile.stack == "arbitrum":
                raise
            price = self._price
        takes_gas = price.gas or price.transaction_gas or self._profile.stack == "arbitrum"
        self._price = price
        self._expires_at = time.monotonic() + (GAS_PRICE_TTL_S if takes_gas else FEE_PRICE_TTL_S)
        return price

    def _is_plausible(self, price: DataPrice) -> bool:
        return all(new <= 2 * old for new, old in zip(astuple(price), astuple(self._price), strict=True))

    async def _fetch_price(self, sender: str) -> DataPrice:
        gas, transaction_gas = self._profile.data_gas_per_byte, 0
        if gas is None:
            estimate = await self._estimate_transfer(sender, _SAMPLE)
            # Arbitrum charges a transaction's own fields by size, which `ENVELOPE_BYTES` covers.
            if estimate > _MAX_SAMPLE_GAS and self._profile.stack != "arbitrum":
                transaction_gas = max(0, await self._estimate_transfer(sender, b"") - 21_000)
                estimate -= transaction_gas
            gas = -(-(estimate - _SAMPLE_GAS) // len(_SAMPLE)) if estimate > _MAX_SAMPLE_GAS else 0
        if self._profile.stack != "op":
            return DataPrice(gas, transaction_gas=transaction_gas)
        queries = [
            _GET_L1_FEE,
            _GET_OPERATOR_FEE + words.encode_uint(0),
            _GET_OPERATOR_FEE + words.encode_uint(_MEGAGAS),
        ]
        l1_fee, *operator_fees = await self._nodes.rpc_batch(
            [("eth_call", ({"to": OP_GAS_PRICE_ORACLE, "data": to_hex(data)}, "latest")) for data in queries]
        )
        # Before Isthmus the oracle has no `getOperatorFee`, and reverts.
        constant_wei, megagas_wei = (
            0 if isinstance(reply, RpcError) and reply.reverted else int.from_bytes(replies.parse_data(reply))
            for reply in operator_fees
        )
        wei_per_byte = -(-int.from_bytes(replies.parse_data(l1_fee)) // len(_SAMPLE))
        return DataPrice(gas, wei_per_byte, constant_wei, max(0, megagas_wei - constant_wei), transaction_gas)

    async def _estimate_transfer(self, sender: str, data: bytes) -> int:
        transfer = {"from": sender, "to": _NO_CONTRACT, "data": to_hex(data)}
        return replies.parse_quantity(await self._nodes.rpc_call("eth_estimateGas", transfer))
