"""A blocking web3.py connection, for the devnet, deployment and tests. The services do not use it."""

import logging
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from surefill_infra.evm.values import to_hex
from surefill_infra.logs import extract_url_secrets, redact_secrets

if TYPE_CHECKING:
    from web3 import Web3

TIMEOUT_S = 120

_node_hosts: set[str] = set()
"""The host of every connected node, for filtering urllib3's logs, which contain whole URLs."""


class NodeError(Exception):
    """A node returned an error or no response. The message never has its URL. `data` is the RPC error's."""

    def __init__(self, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.data = data


def connect_web3(url: str, *, timeout_s: float = TIMEOUT_S) -> "Web3":
    """Return a `Web3` that keeps its connection open, never retries, and contacts only `url`.

    It does not log `url`, which may hold an API key. A node that does not respond raises `NodeError`.
    """
    import requests
    from web3 import HTTPProvider, Web3  # Slow to import.

    class Session(requests.Session):
        def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
            try:
                response = super().send(request, **options | {"allow_redirects": False})
            except OSError as error:
                raise NodeError(f"the node did not respond ({type(error).__name__})") from None
            if response.status_code >= 300:
                raise NodeError(f"the node responded with HTTP {response.status_code}")
            return response

    session = Session()
    session.trust_env = False  # The services ignore HTTP_PROXY too.
    provider = HTTPProvider(url, {"timeout": timeout_s}, session, exception_retry_configuration=None)
    provider.global_ccip_read_enabled = False
    provider.logger = logging.Logger("unused", logging.CRITICAL)
    _node_hosts.add(urlsplit(url).hostname or "")
    logging.getLogger("urllib3.connectionpool").addFilter(_is_free_of_node_hosts)
    w3 = Web3(provider)
    # The first follows ENS gateways. The second rejects the blocks of proof-of-authority chains.
    w3.middleware_onion.remove("ens_name_to_address")
    w3.middleware_onion.remove("validation")
    return w3


def _is_free_of_node_hosts(record: logging.LogRecord) -> bool:
    return not any(host in record.getMessage() for host in tuple(_node_hosts))


class Node:
    """Wraps `w3` with raw JSON-RPC values and a single exception type."""

    def __init__(self, url: str) -> None:
        self.url = url

    @cached_property
    def w3(self) -> "Web3":
        return connect_web3(self.url)

    def rpc_call(self, method: str, *params: Any) -> Any:
        try:
            reply: Any = self.w3.provider.make_request(method, params)  # type: ignore[arg-type]
            if not (rpc_error := reply.get("error")):
                return reply["result"]
            reason, data = str(rpc_error.get("message")), rpc_error.get("data")
        except (AttributeError, KeyError, ValueError):
            raise NodeError(f"the node's response to {method} is not JSON-RPC") from None
        raise NodeError(f"{method} failed: {redact_secrets(reason, extract_url_secrets(self.url))}", data)

    def call_uint(self, to: str, calldata: bytes) -> int:
        return int(self.rpc_call("eth_call", {"to": to, "data": to_hex(calldata)}, "latest"), 16)

    def send_transaction(
        self, key: str, to: str | None, data: bytes, *, value: int = 0, tip_wei: int = 0
    ) -> str:
        """Sign and broadcast one transaction, and return its hash. `tip_wei` is added to the tip."""
        from eth_utils.address import to_checksum_address  # Slow to import.

        account = self.w3.eth.account.from_key(key)
        call = {"from": account.address, "data": to_hex(data), "value": hex(value)}
        call |= {"to": to_checksum_address(to)} if to else {}
        transaction = call | {
            "chainId": self.rpc_call("eth_chainId"),
            "nonce": self.rpc_call("eth_getTransactionCount", account.address, "pending"),
            "gas": int(self.rpc_call("eth_estimateGas", call), 16) * 5 // 4,
            **self._estimate_fees(tip_wei),
        }
        raw_transaction = account.sign_transaction(transaction).raw_transaction
        return str(self.rpc_call("eth_sendRawTransaction", to_hex(raw_transaction)))

    def wait_for_receipt(
        self, tx_hash: str, wait: Callable[[], object] = lambda: time.sleep(0.2)
    ) -> dict[str, Any]:
        """Call `wait` until `tx_hash` has a receipt, and return it. Raise `NodeError` unless it succeeded."""
        deadline = time.monotonic() + TIMEOUT_S
        while not (receipt := self._fetch_receipt(tx_hash)):
            if time.monotonic() > deadline:
                raise NodeError(f"transaction {tx_hash} has not been mined in {TIMEOUT_S} s, and may yet be")
            wait()
        if int(receipt["status"], 16) != 1:
            raise NodeError(f"transaction {tx_hash} reverted")
        return dict(receipt)

    def _fetch_receipt(self, tx_hash: str) -> Any:
        try:
            return self.rpc_call("eth_getTransactionReceipt", tx_hash)
        except NodeError as error:
            if "indexing is in progress" in str(error):  # A new geth returns this for any unknown hash.
                return None
            raise

    def _estimate_fees(self, tip_wei: int) -> dict[str, int]:
        price_wei = int(self.rpc_call("eth_gasPrice"), 16) + tip_wei
        base_fee = self.rpc_call("eth_getBlockByNumber", "latest", False).get("baseFeePerGas")
        if base_fee is None:
            return {"gasPrice": price_wei}
        return {"maxFeePerGas": 2 * price_wei, "maxPriorityFeePerGas": max(price_wei - int(base_fee, 16), 0)}
