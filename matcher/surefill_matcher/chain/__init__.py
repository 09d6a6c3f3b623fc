"""Reads from the chain."""
