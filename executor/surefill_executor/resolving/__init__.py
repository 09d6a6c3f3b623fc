"""Collects evidence from the chain, and records the outcomes that it proves."""
