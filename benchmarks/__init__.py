"""`python -m benchmarks`: Surefill against relays written in viem, each in turn on a fresh Anvil."""
