"""Calldata for the venue's small functions. Each read returns one word."""

from surefill_contracts.abi import compute_selector
from surefill_infra.evm import words


def encode_filled(owner: str, nonce: int) -> bytes:
    return (
        compute_selector("filled(address,uint256)") + words.encode_address(owner) + words.encode_uint(nonce)
    )


def encode_seen_nonces(owner: str, nonce: int) -> bytes:
    """The call returns the hash of the `data` that the nonce is bound to, or zero."""
    return (
        compute_selector("seenNonces(address,uint256)")
        + words.encode_address(owner)
        + words.encode_uint(nonce)
    )


def encode_used_nonces(owner: str, nonce: int) -> bytes:
    """The call returns whether an action of a module other than a trade module has used this nonce."""
    return (
        compute_selector("usedNonces(address,uint256)")
        + words.encode_address(owner)
        + words.encode_uint(nonce)
    )


def encode_trade_executors(key: str) -> bytes:
    return compute_selector("tradeExecutors(address)") + words.encode_address(key)


def encode_allowed_modules(module: str) -> bytes:
    return compute_selector("allowedModules(address)") + words.encode_address(module)


def encode_domain_separator() -> bytes:
    return compute_selector("domainSeparator()")


def encode_session_keys(signer: str, owner: str) -> bytes:
    """The call returns the time until which `signer` may sign for `owner`."""
    return (
        compute_selector("sessionKeys(address,address)")
        + words.encode_address(signer)
        + words.encode_address(owner)
    )


def encode_subaccount_owner(id: int) -> bytes:
    return compute_selector("subAccountToOwner(uint256)") + words.encode_uint(id)


def encode_is_valid_signature(digest: bytes, signature: bytes) -> bytes:
    """ERC-1271. For a valid signature, the call returns its own selector."""
    return (
        compute_selector("isValidSignature(bytes32,bytes)")
        + digest
        + words.encode_uint(64)
        + words.encode_bytes(signature)
    )


def encode_set_trade_executor(key: str, allowed: bool) -> bytes:
    return (
        compute_selector("setTradeExecutor(address,bool)")
        + words.encode_address(key)
        + words.encode_uint(allowed)
    )
