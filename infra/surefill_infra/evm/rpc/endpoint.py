"""One JSON-RPC endpoint: batching, matching of replies by id, rate limits and health."""

import asyncio
import itertools
import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import orjson

from surefill_infra.backoff import ExponentialBackoff
from surefill_infra.errors import Unavailable
from surefill_infra.evm.rpc.errors import Limit, LimitError, RpcError
from surefill_infra.evm.rpc.throttle import Throttle
from surefill_infra.evm.rpc.transports import Traffic, Transport
from surefill_infra.logs import redact_secrets

RpcCall: TypeAlias = tuple[str, Sequence[Any]]
RpcReply: TypeAlias = Any
"""An RPC call's result, or an `Unavailable` instance if it failed."""

MAX_BATCH_BYTES = 1_000_000
MAX_BACKOFF_S = 2.0
SHORT_WAIT_S = 2.0
"""A request sleeps through a throttle delay up to this long. With a longer one it fails immediately."""
MAX_OVERLAPPING_SENDS = 64

_CHAIN_ID = re.compile(r"0x[0-9a-fA-F]{1,16}")


class WrongChainError(Unavailable):
    pass


class Endpoint:
    def __init__(
        self, name: str, transport: Transport, secrets: Sequence[str] = (), traffic: Traffic | None = None
    ) -> None:
        self.name, self.transport, self._secrets = name, transport, secrets
        self.traffic = traffic or Traffic()
        self.calls = self.traffic.calls
        self.throttle = Throttle()
        self.failure: str | None = None
        self.last_reply_at = 0.0
        self.unchecked_chain_id: int | None = None
        """The chain id to verify before the endpoint is used."""
        self._backoff, self._backoff_until = ExponentialBackoff(initial_s=0.1, max_s=MAX_BACKOFF_S), 0.0
        self._rejected_batch_size = math.inf
        """The size of the last rejected batch. Reset when a batch as large succeeds."""
        self._supports_estimate_block = True
        self._is_probing = False
        self._ids = itertools.count(1)
        self._in_flight = asyncio.Semaphore(32)
        self._overlapping = asyncio.Semaphore(MAX_OVERLAPPING_SENDS)

    @property
    def is_backing_off(self) -> bool:
        return time.monotonic() < self._backoff_until or self.throttle.wait_s > 0

    async def send_calls(self, calls: Sequence[RpcCall], *, in_order: bool = False) -> list[RpcReply]:
        """Return a reply for each of `calls`. Never raises. `in_order` sends the batches sequentially."""
        if self.unchecked_chain_id is not None and (error := await self.check_chain()):
            return [error] * len(calls)
        if not in_order:
            replies = await asyncio.gather(*map(self._send_batch, self._split_batches(calls)))
            return [result for reply in replies for result in reply]
        results: list[RpcReply] = []
        for batch in self._split_batches(calls):
            results += await self._send_batch(batch, in_order=True)
            if self.failure:
                break
        return results + [Unavailable(f"{self.name}: {self.failure}")] * (len(calls) - len(results))

    async def send_calls_unbatched(self, calls: Sequence[RpcCall]) -> list[RpcReply]:
        """Send `calls` concurrently, one per request, for methods with slow replies. Never raises."""
        if self.unchecked_chain_id is not None and (error := await self.check_chain()):
            return [error] * len(calls)
        replies = await asyncio.gather(*(self._send_request([call], self._overlapping) for call in calls))
        return [result for [result] in replies]

    async def check_chain(self) -> Unavailable | None:
        [result] = await self._send_request([("eth_chainId", ())], self._in_flight)
        # A sequencer's send endpoint may serve nothing but sends.
        if isinstance(result, Unavailable) and not (isinstance(result, RpcError) and result.unsupported):
            return result
        if not isinstance(result, RpcError):
            if not (isinstance(result, str) and _CHAIN_ID.fullmatch(result)):
                return Unavailable(self._record_failure("returned a malformed chain id"))
            if self.unchecked_chain_id not in (None, int(result, 16)):
                return WrongChainError(self._record_failure(f"is on chain {int(result, 16)}"))
        self.unchecked_chain_id = None
        return None

    async def probe_health(self) -> None:
        """Check in the background whether a failed endpoint has recovered."""
        if self.failure and not self.is_backing_off and not self._is_probing:
            self._is_probing = True
            try:
                await self.send_calls([("eth_blockNumber", ())])
            finally:
                self._is_probing = False

    def _split_batches(self, calls: Sequence[RpcCall]) -> Iterator[Sequence[RpcCall]]:
        limit, start, size = self.throttle.batch_calls, 0, 0
        for index, (_, params) in enumerate(calls):
            call_size = _measure_size(params[0]) if params else 0
            if index > start and (index - start == limit or size + call_size > MAX_BATCH_BYTES):
                yield calls[start:index]
                start, size = index, 0
            size += call_size
        if calls:
            yield calls[start:]

    async def _send_batch(self, calls: Sequence[RpcCall], *, in_order: bool = False) -> list[RpcReply]:
        """Send one batch. Retry with fewer parameters or smaller batches if the node rejects either."""
        if not self._supports_estimate_block:
            calls = [(m, params[:1] if m == "eth_estimateGas" else params) for m, params in calls]
        results = await self._send_request(calls, self._in_flight)
        for (method, params), result in zip(calls, results, strict=True):
            if method == "eth_estimateGas" and params[1:] and getattr(result, "extra_parameter", False):
                self._supports_estimate_block = False
                return await self._send_batch(calls, in_order=in_order)
        if len(calls) > 1 and await self._is_too_large(calls, results):
            self.throttle.shrink_batches(len(calls))
            return await self.send_calls(calls, in_order=in_order)
        return results

    async def _is_too_large(self, calls: Sequence[RpcCall], results: Sequence[RpcReply]) -> bool:
        """Return whether a batch of this size has failed twice because of its size.

        Providers reject a batch with any message and status. Unless the error names the size, the test is
        whether the first call has a different result alone.
        """
        limits = {result.limit for result in results if isinstance(result, RpcError)}
        if Limit.SIZE not in limits and not _is_uniform_failure(results):
            self._rejected_batch_size = (
                math.inf if len(calls) >= self._rejected_batch_size else self._rejected_batch_size
            )
            return False
        is_first_rejection, self._rejected_batch_size = self._rejected_batch_size == math.inf, len(calls)
        if is_first_rejection or Limit.QUOTA in limits or self.throttle.wait_s:
            return False
        if Limit.SIZE in limits:
            return True
        [single_result] = await self._send_request(calls[:1], self._in_flight)
        return not isinstance(single_result, Unavailable) or str(single_result) != str(results[0])

    async def _send_request(self, calls: Sequence[RpcCall], semaphore: asyncio.Semaphore) -> list[RpcReply]:
        messages = [{"jsonrpc": "2.0", "id": next(self._ids), "method": m, "params": p} for m, p in calls]
        try:
            async with semaphore:
                await self._wait_for_throttle(len(calls))
                self.calls.update(method for method, _ in calls)
                reply = await self.transport.exchange(messages if len(calls) > 1 else messages[0])
            results = self._match_replies(messages, reply)
        except _ThrottledError as error:
            return [error] * len(calls)
        except LimitError as error:
            results = [error] * len(calls)
        except Unavailable as error:
            return [Unavailable(self._record_failure(str(error)))] * len(calls)
        limit = getattr(results[0], "limit", None)
        if limit in (Limit.RATE, Limit.QUOTA) and all(getattr(a, "limit", None) is limit for a in results):
            wait_s = results[0].wait_s if isinstance(results[0], LimitError) else 0
            if wait_s or (limit is Limit.RATE and self.failure == limit.value):
                self.throttle.reduce_rate(wait_s)
            return [LimitError(self._record_failure(limit.value), limit)] * len(calls)
        self.throttle.record_success()
        self._backoff.reset()
        self.failure, self._backoff_until, self.last_reply_at = None, 0.0, time.monotonic()
        return results

    async def _wait_for_throttle(self, calls: int) -> None:
        if 0 < self.throttle.wait_s <= SHORT_WAIT_S:
            await asyncio.sleep(self.throttle.wait_s + 0.01)
        if not self.throttle.wait_s:
            await self.throttle.acquire_capacity(calls)
        if wait_s := self.throttle.wait_s:
            raise _ThrottledError(
                f"{self.name}: asked for no requests for another {math.ceil(wait_s)} s", Limit.RATE
            )

    def _match_replies(self, messages: Sequence[dict[str, Any]], reply: Any) -> list[RpcReply]:
        items = [item for item in (reply if isinstance(reply, list) else [reply]) if isinstance(item, dict)]
        by_id = {str(item.get("id")): item for item in items}
        # A reply without an id applies to the whole request. For a batch, only a limit error is accepted.
        request_result = self._parse_reply(by_id.get("None", {}))
        if len(messages) > 1 and not getattr(request_result, "limit", None):
            request_result = self._parse_reply({})
        return [
            self._parse_reply(by_id[key]) if (key := str(m["id"])) in by_id else request_result
            for m in messages
        ]

    def _parse_reply(self, reply: dict[str, Any]) -> RpcReply:
        if error := reply.get("error"):
            error = error if isinstance(error, dict) else {"message": error}
            message = redact_secrets(str(error.get("message")), self._secrets)[:300]
            return RpcError(error.get("code"), message, error.get("data"))
        return (
            reply["result"]
            if "result" in reply
            else Unavailable(f"{self.name}: the reply has no result for a call")
        )

    def _record_failure(self, cause: str) -> str:
        self.failure, self._backoff_until = cause, time.monotonic() + self._backoff.increase()
        return f"{self.name}: {cause}"


class _ThrottledError(LimitError):
    """The request was not sent."""


def _measure_size(parameter: Any) -> int:
    return len(parameter if isinstance(parameter, str) else orjson.dumps(parameter))


def _is_uniform_failure(results: Sequence[RpcReply]) -> bool:
    """Return whether all calls failed, with no reply or with one identical, non-definite error."""
    errors = [result for result in results if isinstance(result, RpcError)]
    is_same_error = len(set(map(str, errors))) <= 1 and not any(error.is_definite for error in errors)
    return is_same_error and all(isinstance(result, Unavailable) for result in results)
