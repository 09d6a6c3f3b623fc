"""The ERC-20 balances and allowances that a call spends."""

from surefill_contracts.abi import compute_selector
from surefill_executor.adapters.abi.allow_list import Function
from surefill_executor.domain.call import Limit

_BALANCE_OF = compute_selector("balanceOf(address)")
_ALLOWANCE = compute_selector("allowance(address,address)")


def get_token_limits(token: str, function: Function, data: bytes) -> tuple[Limit, ...]:
    """ERC-721's `transferFrom` has the same signature, and differs in having no standard proof."""
    amount = int.from_bytes(data[-32:])
    if function.signature == "transfer(address,uint256)":
        return (Limit(token, _BALANCE_OF, amount, kind="left_for_caller"),)
    if function.signature == "transferFrom(address,address,uint256)" and function.proof:
        owner = data[4:36]
        return (
            Limit(token, _BALANCE_OF + owner, amount, kind="left"),
            Limit(token, _ALLOWANCE + owner, amount, kind="left_for_caller"),
        )
    return ()
