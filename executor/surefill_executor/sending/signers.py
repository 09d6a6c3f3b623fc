"""Loads the signing keys from the settings."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from surefill_executor.sending.kms import KmsSigner
from surefill_executor.settings import ExecutorSettings, parse_private_key
from surefill_infra.errors import SetupError
from surefill_infra.evm.signing import Key
from surefill_infra.evm.transaction import UnsignedTransaction
from surefill_infra.evm.values import keccak, to_hex

_PUBLIC_ADDRESSES = frozenset(
    {
        "0xf39fd6e51aad88f6f4ce6ab8827279cfffb92266",
        "0x70997970c51812dc3a010c7d01b50e0d17dc79c8",
        "0x3c44cdddb6a900fa2b585dd299e03d12fa4293bc",
        "0x90f79bf6eb2c4f870365e785982e1f101e93b906",
        "0x15d34aaf54267db7d7c367839aaf71a00a2c6a65",
        "0x9965507d1a55bcc2695c58ba16fb37d819b0a4dc",
        "0x976ea74026e726554db657fa54763abd0c3a0aa9",
        "0x14dc79964da2c08b23698b3d3cc7ca32193d9955",
        "0x23618e81e3f5cdf7f54c3d65f7fbc0abf5b21e8f",
        "0xa0ee7a142d267c1f36714e4a8f75612f20a79720",
    }
)
"""Anvil's and Hardhat's accounts, whose private keys are public."""


class Signer(Protocol):
    @property
    def address(self) -> str: ...

    async def sign_digests(self, digests: Sequence[bytes]) -> list[bytes]:
        """Sign `digests` or a prefix of them, in the format of `Key`.

        Raise `Unavailable` if none is signed.
        """


class LocalSigner:
    def __init__(self, key: Key) -> None:
        self._key, self.address = key, key.address

    async def sign_digests(self, digests: Sequence[bytes]) -> list[bytes]:
        return [self._key.sign(digest) for digest in digests]


async def load_signers(settings: ExecutorSettings, *, local: bool) -> list[Signer]:
    """Return one signer per address in `settings`. Raise `SetupError` unless each can sign."""
    sources: dict[str, Sequence[Signer]] = {
        "PRIVATE_KEY": [LocalSigner(parse_private_key(secret)) for secret in settings.private_key],
        "KEYSTORE_FILE": [
            LocalSigner(await asyncio.to_thread(_decrypt_keystore, file, settings))
            for file in settings.keystore_file
        ],
        "KMS_KEY_ID": [await KmsSigner.connect(key_id, settings) for key_id in settings.kms_key_id],
    }
    by_address: dict[str, Signer] = {}
    for setting, signers in sources.items():
        for signer in signers:
            if not local and signer.address in _PUBLIC_ADDRESSES:
                raise SetupError(
                    f"{setting}: {signer.address} is one of Anvil's public keys, and this is not Anvil"
                )
            by_address[signer.address] = signer
    if not by_address:
        raise SetupError("PRIVATE_KEY: not set, and neither is KEYSTORE_FILE or KMS_KEY_ID")
    return list(by_address.values())


def _decrypt_keystore(file: Path, settings: ExecutorSettings) -> Key:
    # Importing it takes longer than the rest of start-up.
    from eth_account import Account

    keystore = _read_secret_file(file, "KEYSTORE_FILE")
    if settings.keystore_password:
        password = settings.keystore_password.get_secret_value()
    else:
        assert settings.keystore_password_file
        password = _read_secret_file(settings.keystore_password_file, "KEYSTORE_PASSWORD_FILE").rstrip("\r\n")
    try:
        return Key(bytes(Account.decrypt(keystore, password)))
    except Exception as error:
        problem = "does not open with this password" if "MAC" in str(error) else "is not a JSON keystore"
        raise SetupError(f"KEYSTORE_FILE: {file} {problem}") from None


def _read_secret_file(file: Path, setting: str) -> str:
    """Read `file`. Errors omit the path, since it may be a secret that was put in the wrong setting."""
    try:
        return file.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"{setting}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{setting}: is not UTF-8 text") from None


async def sign_transactions(
    signer: Signer, transactions: Sequence[UnsignedTransaction]
) -> list[tuple[str, bytes]]:
    """Return the hash and raw bytes of each of `transactions`, or of the prefix that `signer` completed."""
    signatures = await signer.sign_digests([transaction.compute_digest() for transaction in transactions])
    raws = map(UnsignedTransaction.encode_signed, transactions, signatures)
    return [(to_hex(keccak(raw)), raw) for raw in raws]
