"""A pool of endpoints: reads fail over, and transactions are broadcast to all."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Self

from pydantic import SecretStr

from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm.rpc.endpoint import Endpoint, RpcCall, RpcReply, WrongChainError
from surefill_infra.evm.rpc.errors import RpcError
from surefill_infra.evm.rpc.transports import HttpTransport, Traffic, WebSocketTransport
from surefill_infra.logs import extract_url_secrets
from surefill_infra.tasks import spawn_task

RETRY_DELAYS_S = (0.05, 0.2)


def unwrap_reply(result: RpcReply) -> Any:
    if isinstance(result, Unavailable):
        raise result
    return result


class Nodes:
    def __init__(self, readers: Sequence[Endpoint], senders: Sequence[Endpoint] = ()) -> None:
        self.endpoints = [*readers, *senders]
        self._readers, self._senders = list(readers), list(senders or readers)
        self.on_head: Callable[[str | None], None] = lambda block_hash: None
        """Called when a `ws://` node announces a block, and with None if one may have been missed."""

    @classmethod
    def from_urls(cls, read_urls: Sequence[SecretStr], send_urls: Sequence[SecretStr] = ()) -> Self:
        """Name each endpoint by its setting and index, since a URL is a secret."""

        def build_endpoint(name: str, url: str) -> Endpoint:
            traffic = Traffic()
            if url.lower().startswith("ws"):
                socket = WebSocketTransport(url, traffic, lambda block_hash: nodes.on_head(block_hash))
                return Endpoint(name, socket, extract_url_secrets(url), traffic)
            return Endpoint(name, HttpTransport(url, traffic), extract_url_secrets(url), traffic)

        def build_endpoints(setting: str, urls: Sequence[SecretStr]) -> list[Endpoint]:
            return [
                build_endpoint(f"{setting}[{index}]", url.get_secret_value())
                for index, url in enumerate(urls)
            ]

        nodes = cls(build_endpoints("RPC_URL", read_urls), build_endpoints("SEND_RPC_URL", send_urls))
        return nodes

    async def verify_chain_id(self, chain_id: int) -> None:
        """Raise `SetupError` for a node on another chain. An unreachable one is verified before first use."""
        for endpoint in self.endpoints:
            endpoint.unchecked_chain_id = chain_id
        checks = [spawn_task(endpoint.check_chain()) for endpoint in self.endpoints]
        completed, _ = await asyncio.wait(checks, timeout=2)
        for check in completed:
            if isinstance(error := check.result(), WrongChainError):
                raise SetupError(f"CHAIN_ID: is {chain_id}, but {error}")
        self._readers.sort(key=lambda endpoint: endpoint.unchecked_chain_id is not None)

    async def fetch_client_version(self) -> str:
        """Return the version in lower case, or "" if unsupported. It is untrusted text: never display it."""
        return str(await self.try_rpc_call("web3_clientVersion") or "").lower()

    async def try_rpc_call(self, method: str, *params: Any) -> Any:
        """Like `rpc_call()`, but return None if the node rejects the method. A limit error still raises."""
        try:
            return await self.rpc_call(method, *params)
        except RpcError as error:
            if error.limit:
                raise
            return None

    @property
    def has_head_subscription(self) -> bool:
        transport = self._readers[0].transport
        return isinstance(transport, WebSocketTransport) and transport.subscription is not None

    async def set_head_subscription(self, enabled: bool) -> None:
        """Subscribe only on the primary endpoint while `enabled`, since providers bill each head."""
        for index, endpoint in enumerate(list(self._readers)):
            if isinstance(endpoint.transport, WebSocketTransport):
                await endpoint.transport.set_head_subscription(enabled and index == 0)

    @property
    def last_reply_at(self) -> float:
        """The monotonic time of the last reply from any read endpoint."""
        return max(endpoint.last_reply_at for endpoint in self._readers)

    def rotate_endpoint(self) -> None:
        """Demote the primary endpoint after a failure or lag. Failed endpoints rank last until a probe
        passes.
        """
        self._readers.append(self._readers.pop(0))
        self._readers.sort(key=lambda endpoint: endpoint.failure is not None)
        for endpoint in self._readers[1:]:
            if endpoint.failure:
                spawn_task(endpoint.probe_health())

    async def rpc_call(self, method: str, *params: Any) -> Any:
        """Return the result, which may be None. Raise `Unavailable`, or `RpcError` for an error reply."""
        [result] = await self.rpc_batch([(method, params)])
        return unwrap_reply(result)

    async def rpc_batch(self, calls: Sequence[RpcCall]) -> list[RpcReply]:
        """Return a reply for each of `calls`. Retryable failures go to the next endpoint, in rounds."""
        if not calls:
            return []
        results: list[RpcReply] = [None] * len(calls)
        missing = list(range(len(calls)))
        for delay_s in (0, *RETRY_DELAYS_S):
            if delay_s:
                await asyncio.sleep(delay_s)
            for endpoint in _select_usable(self._readers):
                replies = await endpoint.send_calls([calls[index] for index in missing])
                for index, reply in zip(missing, replies, strict=True):
                    results[index] = reply
                if endpoint.failure and endpoint is self._readers[0]:
                    self.rotate_endpoint()
                if not (missing := [index for index in missing if _is_retryable(results[index])]):
                    return results
        return results

    async def broadcast_transactions(
        self, raw_transactions: Sequence[bytes], *, overlap: bool = False
    ) -> list[Unavailable | None]:
        """Broadcast to all healthy endpoints, in order. Return an error per transaction, or None if accepted.

        Returns once each is accepted by some endpoint; requests to slower ones continue in the background.
        `overlap` is for a sequencer that replies only after inclusion, and orders nonces itself.
        """
        calls = [("eth_sendRawTransaction", ["0x" + raw.hex()]) for raw in raw_transactions]
        errors: list[Unavailable | None] = [Unavailable("no endpoint replied")] * len(raw_transactions)
        broadcasts = [
            spawn_task(
                endpoint.send_calls_unbatched(calls) if overlap else endpoint.send_calls(calls, in_order=True)
            )
            for endpoint in _select_usable(self._senders)
        ]
        for broadcast in asyncio.as_completed(broadcasts):
            for index, result in enumerate(await broadcast):
                if not isinstance(result, Unavailable):
                    errors[index] = None
                elif errors[index] is not None and not _is_transaction_error(errors[index]):
                    errors[index] = result
            if not any(errors):
                break
        return errors

    async def close(self) -> None:
        for endpoint in self.endpoints:
            await endpoint.transport.close()


def _select_usable(endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    return [endpoint for endpoint in endpoints if not endpoint.is_backing_off] or list(endpoints)


def _is_retryable(result: RpcReply) -> bool:
    return not result.is_definite if isinstance(result, RpcError) else isinstance(result, Unavailable)


def _is_transaction_error(error: Unavailable | None) -> bool:
    return isinstance(error, RpcError) and not error.limit
