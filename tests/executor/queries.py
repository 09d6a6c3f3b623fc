"""Short queries of the node and the executor."""


def count_pooled(net):
    return int(net.rpc("txpool_status")["pending"], 16)


async def list_settlements(executor, **query):
    return (await executor.get("/v1/settlements", **query))["settlements"]
