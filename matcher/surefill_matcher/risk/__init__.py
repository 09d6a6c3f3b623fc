"""Prevents orders that cannot settle from affecting other traders."""
