"""A node's cap on a transaction's gas limit times its fee, which bounds the size of a batch."""

import secrets
import time

from surefill_executor.domain.send_errors import SendAction, classify_send_error, parse_fee_cap_wei
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Nodes
from surefill_infra.evm.signing import Key
from surefill_infra.evm.transaction import Fees, UnsignedTransaction
from surefill_infra.evm.values import ONE

DEFAULT_CAP_WEI = ONE
"""The default of geth and reth."""
PROBE_INTERVAL_S = 3600
PROBE_RETRY_INTERVAL_S = 60
_PROBE_GAS = 1_000_000


class FeeCap:
    def __init__(self, nodes: Nodes, chain_id: int, profile: Profile) -> None:
        self._nodes, self._chain_id = nodes, chain_id
        self._is_configured = profile.max_transaction_fee_eth is not None
        self._cap_wei = int((profile.max_transaction_fee_eth or 0) * ONE) or DEFAULT_CAP_WEI
        self._next_probe_at = 0.0

    async def get_max_batch_gas(self, required_gas: int, fees: Fees) -> int:
        """Return the maximum gas of a batch. It uses half of the cap, since a replacement costs more."""
        required_wei = 2 * required_gas * fees.max_fee_wei
        if (
            required_wei > self._cap_wei
            and not self._is_configured
            and time.monotonic() >= self._next_probe_at
        ):
            await self._probe_cap(2 * required_wei, fees)
        return self._cap_wei // 2 // max(1, fees.max_fee_wei)

    def record_send_error(self, message: str, cost_wei: int) -> None:
        """Update the cap if `message` shows that it caused the rejection of a transaction of `cost_wei`."""
        if (reported_wei := parse_fee_cap_wei(message)) is not None:
            self._cap_wei = reported_wei if 0 < reported_wei < cost_wei else min(self._cap_wei, cost_wei // 2)
            self._next_probe_at = time.monotonic() + PROBE_INTERVAL_S

    async def _probe_cap(self, cost_wei: int, fees: Fees) -> None:
        """Test `cost_wei` against the cap with a transaction from a new, empty key, which cannot mine.

        No RPC method returns the cap. A node checks it before the balance, so an insufficient-funds error
        means that the cost is allowed.
        """
        self._next_probe_at, key = time.monotonic() + PROBE_RETRY_INTERVAL_S, Key(secrets.token_bytes(32))
        price = Fees(cost_wei // _PROBE_GAS + fees.max_fee_wei, fees.tip_wei)
        probe = UnsignedTransaction(
            chain_id=self._chain_id, nonce=0, to=key.address, data=b"", gas=_PROBE_GAS, fees=price
        )
        [error] = await self._nodes.broadcast_transactions(
            [probe.encode_signed(key.sign(probe.compute_digest()))]
        )
        if error is None or classify_send_error(str(error)) is SendAction.FUND:
            self._cap_wei, self._next_probe_at = cost_wei, 0
        else:
            self.record_send_error(str(error), cost_wei)
