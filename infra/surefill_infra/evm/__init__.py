"""EVM values, JSON-RPC, blocks, finality and chain profiles."""
