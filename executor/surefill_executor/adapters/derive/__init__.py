"""Derive's trades and signed actions."""
