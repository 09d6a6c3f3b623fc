"""Reads the chain: heads, receipts, the user of a nonce, prices and simulations."""
