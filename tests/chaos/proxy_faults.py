"""Random faults for the proxies."""

from tests.support import corrupt_responses
from tests.support import node_faults as faults
from tests.support.node_proxy import ANY, BATCH, SEND
from tests.support.proxy import apply_after_forwarding, delay_request, drop_connection, return_status

MAX_ACTIVE_FAULTS = 3


async def _truncate_and_reverse(requests, forward):
    return (await forward(requests))[:0:-1]


def _clear_block_hash(receipt):
    return receipt | {"blockHash": "0x" + "00" * 32}


def _list_node_faults():
    """Return (methods, probability, rule) for each fault."""
    return [
        (SEND, 0.05, apply_after_forwarding(drop_connection())),
        (SEND, 0.05, apply_after_forwarding(return_status(502))),
        (SEND, 0.3, apply_after_forwarding(faults.return_error("nonce too low"))),
        (faults.RECEIPTS, 1, faults.return_result(None)),
        (faults.RECEIPTS, 0.5, faults.rewrite_result(_clear_block_hash)),
        (faults.RECEIPTS, 0.5, faults.return_error("transaction indexing is in progress")),
        (faults.SIMULATIONS, 0.2, faults.return_error("header not found")),
        (faults.STATE, 1, faults.prune_state(2)),
        ((*faults.BLOCKS, "eth_getBlockReceipts"), 1, faults.add_foreign_transactions(50)),
        (BATCH, 0.3, _truncate_and_reverse),
        (BATCH, 0.3, delay_request(0.5)),
    ]


def _list_pool_faults(head):
    """Return the faults that can keep a sent transaction out of its key's pending nonce."""
    return [
        (SEND, 0.05, return_status(403)),
        (SEND, 0.1, faults.drop_transaction),
        (SEND, 0.05, faults.return_error("transaction underpriced")),
        (SEND, 1, faults.limit_pool_size(64)),
        (SEND, 1, faults.limit_pool_size(64, silent=True)),
        (ANY, 0.02, return_status(429)),
        (ANY, 0.02, return_status(200, "<html>")),
        (ANY, 0.5, faults.freeze_head(head - 3)),
        (ANY, 1, faults.freeze_head(head)),
    ]


_GATEWAY_FAULTS = [
    ("", 0.1, drop_connection()),
    ("", 0.1, apply_after_forwarding(drop_connection())),
    ("", 0.1, return_status(503, "no healthy upstream")),
    ("", 0.1, apply_after_forwarding(return_status(502, "<html>Bad Gateway</html>"))),
    ("", 0.1, apply_after_forwarding(return_status(200, ""))),
    ("", 0.1, apply_after_forwarding(return_status(200, '{"accepted": tr'))),
    ("", 0.2, delay_request(2)),
]


def _apply_with_probability(random, probability, fault):
    async def rule(message, forward):
        return await (fault(message, forward) if random.random() < probability else forward(message))

    return rule


def _build_corruption_rule(name, fault_counts):
    corruption = corrupt_responses.Corruption.from_name(name)

    async def rule(call, forward):
        result = await forward(call)
        if not corruption.try_trigger(call.method, call.params, result):
            return result
        fault_counts["corrupt responses"] += 1
        return corruption.corrupt_result(result)

    return rule


def replace_faults(random, nodes, gateway, head, fault_counts):
    """Replace the faults of every proxy, and make one node return a corrupt response."""
    node_faults = _list_node_faults() + _list_pool_faults(head)
    for proxy, choices in [*((node, node_faults) for node in nodes), (gateway, _GATEWAY_FAULTS)]:
        proxy.clear_rules()
        for target, probability, fault in random.sample(choices, random.randint(0, MAX_ACTIVE_FAULTS)):
            proxy.on(target, _apply_with_probability(random, probability, fault))
    random.choice(nodes).on(
        ANY, _build_corruption_rule(random.choice(list(corrupt_responses.CORRUPTIONS)), fault_counts)
    )
