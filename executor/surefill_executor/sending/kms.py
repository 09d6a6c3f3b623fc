"""Signs with a key that is stored in AWS KMS."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import coincurve
import tenacity
from coincurve import ecdsa
from pydantic import SecretStr

from surefill_executor.settings import ExecutorSettings
from surefill_infra.alerts import Alerts
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm.signing import CURVE_ORDER, derive_address, recover_signer
from surefill_infra.evm.values import keccak
from surefill_infra.tasks import cancel_tasks

CONCURRENCY = 16
MAX_SIGNATURES_PER_BATCH = 128
ATTEMPT_TIMEOUT_S = 2
REQUEST_TIMEOUT_S = 8
"""Covers all attempts and the credential lookup, which boto3's own timeouts exclude."""
PROBE_DIGEST = keccak(b"Surefill: can this key sign?")


class _ThrottledError(Unavailable):
    """The account has exceeded its quota of requests per second."""


def convert_der_signature(der: bytes, digest: bytes, address: str) -> bytes | None:
    """Normalize `s` and add the recovery id, which KMS omits.

    Return None unless `address` signed `digest`.
    """
    try:
        compact = ecdsa.serialize_compact(ecdsa.der_to_cdata(der))
    except ValueError:
        return None
    s = int.from_bytes(compact[32:])
    normalized = compact[:32] + min(s, CURVE_ORDER - s).to_bytes(32)
    return next(
        (
            signature
            for v in (b"\x1b", b"\x1c")
            if recover_signer(digest, signature := normalized + v) == address
        ),
        None,
    )


class KmsSigner:
    def __init__(self, client: Any, arn: str, address: str) -> None:
        self._client, self._arn, self.address = client, arn, address
        self._threads = ThreadPoolExecutor(CONCURRENCY, "kms")
        self._semaphore = asyncio.Semaphore(CONCURRENCY)
        self._failure: str | None = None
        self._signed_at = 0.0

    @classmethod
    async def connect(cls, key_id: str, settings: ExecutorSettings) -> Self:
        """Connect to the key `key_id`. Raise `SetupError` unless it has the right key spec and can sign."""
        try:
            client = await asyncio.to_thread(_create_client, key_id, settings)
            key = await _send_request(None, partial(client.get_public_key, KeyId=key_id))
            if (key.get("KeySpec") or key.get("CustomerMasterKeySpec")) != "ECC_SECG_P256K1":
                raise SetupError("KMS_KEY_ID: must name a key whose spec is ECC_SECG_P256K1")
            # The DER form ends with the point. The ARN is kept, since an alias can be moved to another key.
            signer = cls(client, key["KeyId"], derive_address(coincurve.PublicKey(key["PublicKey"][-65:])))
            await signer._sign_digest(PROBE_DIGEST)
        except Unavailable as outage:
            raise SetupError(f"KMS_KEY_ID: {outage}") from None
        return signer

    async def sign_digests(self, digests: Sequence[bytes]) -> list[bytes]:
        """Sign a bounded prefix of `digests`, so that throttling does not delay the first transactions.

        While KMS is down this fails immediately, so that another key claims the settlements.
        """
        if self._failure:
            raise Unavailable(self._failure)
        tasks = [
            asyncio.create_task(self._sign_digest(digest)) for digest in digests[:MAX_SIGNATURES_PER_BATCH]
        ]
        signatures = []
        try:
            for task in tasks:
                signatures.append(await task)
        except Unavailable as outage:
            self._failure = str(outage)
            if not signatures:
                raise
        finally:
            await cancel_tasks(*tasks)
        return signatures

    async def check_health(self, alerts: Alerts) -> None:
        """Update the `signer_down` alert, and probe for the end of an outage."""
        await asyncio.sleep(0.5)
        if self._failure:
            with contextlib.suppress(Unavailable):
                await self._sign_digest(PROBE_DIGEST)
                self._failure = None
        alerts.update_alert("signer_down", self.address, self._failure)

    async def _sign_digest(self, digest: bytes) -> bytes:
        options = {"MessageType": "DIGEST", "SigningAlgorithm": "ECDSA_SHA_256"}
        request = partial(self._client.sign, KeyId=self._arn, Message=digest, **options)
        retry = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_ThrottledError),
            wait=tenacity.wait_random(0.05, 0.5),
            # Throttling is not an outage while some requests succeed.
            stop=lambda state: time.monotonic() - max(state.start_time, self._signed_at) > REQUEST_TIMEOUT_S,
            reraise=True,
        )
        async with self._semaphore:
            reply: dict[str, Any] = await retry(_send_request, self._threads, request)
        self._signed_at = time.monotonic()
        if signature := convert_der_signature(reply.get("Signature", b""), digest, self.address):
            return signature
        raise Unavailable(f"KMS returned a signature that does not recover to {self.address}")


async def _send_request(
    threads: ThreadPoolExecutor | None, request: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_S):
            return await asyncio.get_running_loop().run_in_executor(threads, request)
    except Exception as error:
        # Report only the error code, since the message contains URLs and account ids.
        code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
        error_type = (
            _ThrottledError if code in ("ThrottlingException", "LimitExceededException") else Unavailable
        )
        raise error_type(f"KMS failed with {code or type(error).__name__}") from None


def _create_client(key_id: str, settings: ExecutorSettings) -> Any:
    try:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, NoRegionError
    except ImportError:
        raise SetupError("KMS_KEY_ID: needs the kms extra; in a clone, run: pip install '.[kms]'") from None

    def reveal_secret(secret: SecretStr | None) -> str | None:
        return secret.get_secret_value() if secret else None

    try:
        return boto3.Session().client(
            "kms",
            region_name=key_id.split(":")[3] if key_id.count(":") >= 5 else settings.aws_region,
            endpoint_url=reveal_secret(settings.aws_endpoint_url),
            aws_access_key_id=reveal_secret(settings.aws_access_key_id),
            aws_secret_access_key=reveal_secret(settings.aws_secret_access_key),
            aws_session_token=reveal_secret(settings.aws_session_token),
            config=Config(
                connect_timeout=ATTEMPT_TIMEOUT_S,
                read_timeout=ATTEMPT_TIMEOUT_S,
                retries={"mode": "standard", "total_max_attempts": 2},
                max_pool_connections=CONCURRENCY,
            ),
        )
    except NoRegionError:
        raise SetupError("AWS_REGION: must be set, unless KMS_KEY_ID is an ARN") from None
    except (BotoCoreError, ValueError) as error:
        raise SetupError(f"KMS_KEY_ID: AWS's settings are unusable: {type(error).__name__}") from None
