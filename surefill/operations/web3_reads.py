"""The commands' own chain queries, made with web3.py over the failover transport."""

import contextlib
from collections.abc import Iterator
from typing import Any

from eth_typing import HexStr
from eth_utils.address import to_checksum_address
from web3 import AsyncWeb3
from web3.exceptions import TransactionNotFound, Web3Exception
from web3.providers.async_base import AsyncBaseProvider
from web3.types import RPCEndpoint, RPCResponse

from surefill_executor.domain.evidence import Inclusion, NonceUse
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.rpc import Nodes, unwrap_reply
from surefill_infra.tasks import RequestCoalescer


class _Provider(AsyncBaseProvider):
    global_ccip_read_enabled = False

    def __init__(self, nodes: Nodes) -> None:
        super().__init__()
        self._coalesced_rpc_call = RequestCoalescer(nodes.rpc_batch)

    async def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        result = unwrap_reply(await self._coalesced_rpc_call((method, params)))
        return {"jsonrpc": "2.0", "id": 1, "result": result}


class Web3Reads:
    """Concurrent queries share a request. Each raises `Unavailable` unless a node's response is valid."""

    def __init__(self, nodes: Nodes) -> None:
        self._eth = AsyncWeb3(_Provider(nodes), middleware=[]).eth

    async def fetch_transaction(self, tx_hash: str) -> NonceUse | None:
        """Fetch a transaction, or None. It may still be pending, so its `inclusion` has no block."""
        with _translate_errors("transaction"), contextlib.suppress(TransactionNotFound):
            fields = await self._eth.get_transaction(HexStr(tx_hash))
            return NonceUse(
                sender=fields["from"].lower(),
                nonce=fields["nonce"],
                inclusion=Inclusion(tx_hash, 0, ""),
                to=(fields.get("to") or "").lower() or None,
                data=bytes(fields["input"]),
                value=fields.get("value") or 0,
                gas=fields["gas"],
                access_list=tuple(entry["address"].lower() for entry in fields.get("accessList") or ()),
            )
        return None

    async def fetch_balance_wei(self, address: str, block_number: int | None = None) -> int:
        with _translate_errors("balance"):
            return int(await self._eth.get_balance(to_checksum_address(address), block_number))

    async def fetch_nonce(self, address: str, block_number: int) -> int:
        with _translate_errors("nonce"):
            return int(await self._eth.get_transaction_count(to_checksum_address(address), block_number))

    async def is_contract(self, address: str) -> bool:
        with _translate_errors("code"):
            return len(await self._eth.get_code(to_checksum_address(address))) > 0

    async def fetch_gas_price_wei(self) -> int:
        with _translate_errors("gas price"):
            return int(await self._eth.gas_price)


@contextlib.contextmanager
def _translate_errors(field_name: str) -> Iterator[None]:
    """Replace web3.py's errors, which quote the node's response and so may hold a secret."""
    try:
        with replies.guard_parsing(field_name):
            yield
    except Web3Exception:
        raise Unavailable(f"a node gave no readable {field_name}") from None
