"""A development chain with funded keys and no contracts."""

import secrets
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, GetPydanticSchema
from pydantic_core import core_schema

from surefill.devnet import mining
from surefill.devnet.block_producer import BlockProducer
from surefill.node import Node, NodeError, connect_web3
from surefill_infra.evm.development import is_scriptable_client
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, from_hex, to_hex

if TYPE_CHECKING:
    from web3 import Web3

KEY_COUNT = 5
"""One owner and four executor keys."""
KEY_BALANCE_WEI = 10_000 * ONE


class DevnetError(Exception):
    """The chain could not be started or used. The message says how to fix that."""


_UnserializedProducer = Annotated[
    BlockProducer | None, GetPydanticSchema(lambda *_: core_schema.any_schema()), Field(exclude=True)
]


@dataclass(frozen=True, kw_only=True)
class DevChain:
    rpc_url: str
    chain_id: int
    owner_key: str
    """Deploys and owns the contracts."""
    executor_keys: tuple[str, ...]
    producer: _UnserializedProducer = field(default=None, compare=False, repr=False)
    """Set only in the process that started a geth."""

    @cached_property
    def node(self) -> Node:
        return Node(self.rpc_url)

    @cached_property
    def w3(self) -> "Web3":
        """A web3.py connection that signs as the owner, so `transact()` needs no sender."""
        from web3.middleware import SignAndSendRawMiddlewareBuilder  # Slow to import.

        w3 = connect_web3(self.rpc_url)
        owner = w3.eth.account.from_key(self.owner_key)
        w3.middleware_onion.inject(SignAndSendRawMiddlewareBuilder.build(owner), layer=0)
        w3.eth.default_account = owner.address
        return w3

    @cached_property
    def is_scriptable(self) -> bool:
        """Whether the node has Hardhat's methods for mining and for writing state, as Anvil also does."""
        return _is_scriptable(self.node)

    def settings(self) -> dict[str, object]:
        """Return the settings that an executor needs, by environment variable."""
        chain = {"RPC_URL": self.rpc_url, "CHAIN_ID": self.chain_id, "PRIVATE_KEY": self.executor_keys[0]}
        # geth is not detected as a development node, and an idle chain never reaches the default depth.
        return chain if self.is_scriptable else chain | {"DEVELOPMENT_NODE": "true"}

    def rpc(self, method: str, *params: Any) -> Any:
        return self.node.rpc_call(method, *params)

    def call_uint(self, to: str, calldata: bytes) -> int:
        return self.node.call_uint(to, calldata)

    def transact(
        self, to: str | None, data: bytes, *, key: str | None = None, value: int = 0
    ) -> dict[str, Any]:
        """Send a transaction, by default as the owner, mine it if necessary, and return its receipt."""
        return self.node.wait_for_receipt(
            self.node.send_transaction(key or self.owner_key, to, data, value=value), self.mine
        )

    def deploy(self, creation: bytes) -> str:
        """Deploy a contract as the owner, and return its address."""
        return str(self.transact(None, creation)["contractAddress"]).lower()

    def mine(self) -> None:
        """Mine one block or, on a node with no method for that, wait briefly for its next block."""
        if self.producer:
            self.producer.mine()
        elif self.is_scriptable:
            self.rpc("evm_mine")
        else:
            time.sleep(0.1)

    def stalled(self) -> AbstractContextManager[None]:
        """Pause mining. On exit, mine the pending transactions."""
        return self.producer.pause_mining() if self.producer else mining.pause_mining(self.node)


def attach_to_node(rpc_url: str) -> DevChain:
    """Fund new keys on the development node at `rpc_url`. Raise `DevnetError` for any other node."""
    node = Node(rpc_url)
    chain_id = int(node.rpc_call("eth_chainId"), 16)
    owner_key, *executor_keys = keys = generate_keys()
    if _is_scriptable(node):
        for key in keys:
            node.rpc_call("hardhat_setBalance", derive_address(key), hex(KEY_BALANCE_WEI))
    else:
        faucet = _fetch_geth_faucet(node)
        for key in keys:
            transfer = {"from": faucet, "to": derive_address(key), "value": hex(KEY_BALANCE_WEI)}
            node.wait_for_receipt(node.rpc_call("eth_sendTransaction", transfer))
    return DevChain(
        rpc_url=rpc_url, chain_id=chain_id, owner_key=owner_key, executor_keys=tuple(executor_keys)
    )


def generate_keys() -> list[str]:
    return [to_hex(secrets.token_bytes(32)) for _ in range(KEY_COUNT)]


def derive_address(key: str) -> str:
    return Key(from_hex(key)).address


def _is_scriptable(node: Node) -> bool:
    return is_scriptable_client(str(node.rpc_call("web3_clientVersion")))


def _fetch_geth_faucet(node: Node) -> str:
    """Return the account of `geth --dev`. Its balance exceeds any real chain's supply, which proves it."""
    try:
        accounts = node.rpc_call("eth_accounts")
    except NodeError:
        accounts = []
    if accounts and int(node.rpc_call("eth_getBalance", accounts[0], "latest"), 16) > 2**200:
        return str(accounts[0])
    raise DevnetError("the node is not a development node: use Anvil, Hardhat or `geth --dev`")
