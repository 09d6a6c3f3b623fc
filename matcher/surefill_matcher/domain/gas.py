"""Caps the gas of a match near what fills usually cost in its market."""

WALLET_GAS = 1_000_000
"""The gas that the signature checks of one match may use."""
TRACE_GAS = 200_000
"""The gas limit for tracing a signature check. It bounds the size of the trace."""
DEFAULT_FILL_GAS = 1_200_000
"""The gas of a fill on a real venue, including its risk checks."""
MAX_TRANSACTION_GAS = 2**24


class GasCaps:
    def __init__(self) -> None:
        self._per_fill: dict[str, int] = {}

    def get_cap(self, symbol: str, fill_count: int) -> int:
        trading_gas = self._per_fill.get(symbol, DEFAULT_FILL_GAS) * fill_count * 3 // 2
        return min(trading_gas + WALLET_GAS, MAX_TRANSACTION_GAS)

    def record_fill(self, symbol: str, fill_count: int, gas_used: int) -> None:
        """Record a settled match with no wallet in it. The estimate rises immediately and decays slowly."""
        self._per_fill[symbol] = max(gas_used // fill_count, self._per_fill.get(symbol, 0) * 19 // 20)

    def raise_cap(self, symbol: str, fill_count: int, cap: int) -> None:
        """Raise the estimate after a match exceeded `cap` through no signer's fault."""
        required_gas = 3 * (cap - WALLET_GAS) // (2 * fill_count)
        self._per_fill[symbol] = max(self._per_fill.get(symbol, 0), required_gas)
