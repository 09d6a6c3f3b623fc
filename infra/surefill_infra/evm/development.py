"""Detection of development nodes. The chain id alone is insufficient, since real networks reuse 1337."""

from surefill_infra.evm.rpc import Nodes

_SCRIPTABLE_CLIENTS = ("anvil", "hardhat")
_DEVELOPMENT_CLIENTS = (*_SCRIPTABLE_CLIENTS, "edr", "ganache", "ethereumjs testrpc")
_DEVELOPMENT_CHAIN_IDS = (1337, 31337)


def is_scriptable_client(client_version: str) -> bool:
    """Return whether this `web3_clientVersion` has Hardhat's methods for mining and for writing state."""
    return client_version.lower().startswith(_SCRIPTABLE_CLIENTS)


async def is_development_node(nodes: Nodes) -> bool:
    """Return whether the node reports the client version of a development node."""
    return (await nodes.fetch_client_version()).startswith(_DEVELOPMENT_CLIENTS)


async def is_automining(nodes: Nodes) -> bool:
    """Return whether a development node mines each transaction on arrival."""
    return await nodes.try_rpc_call("hardhat_getAutomine") is True


async def may_be_geth_dev(nodes: Nodes, chain_id: int) -> bool:
    """Return whether the node resembles `geth --dev`. So does a private network of one node."""
    return (
        chain_id in _DEVELOPMENT_CHAIN_IDS
        and await nodes.try_rpc_call("net_peerCount") == "0x0"
        and bool(await nodes.try_rpc_call("eth_accounts"))
    )
