"""JSON-RPC to one or more nodes."""

from surefill_infra.evm.rpc.endpoint import Endpoint, RpcCall, RpcReply
from surefill_infra.evm.rpc.errors import Limit, RpcError
from surefill_infra.evm.rpc.nodes import Nodes, unwrap_reply
from surefill_infra.evm.rpc.transports import Transport

__all__ = ["Endpoint", "Limit", "Nodes", "RpcCall", "RpcError", "RpcReply", "Transport", "unwrap_reply"]
