"""Settles matches on chain exactly once, and says only what the chain has shown."""
