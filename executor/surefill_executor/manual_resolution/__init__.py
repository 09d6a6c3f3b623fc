"""Resolves one settlement or transaction at an operator's request."""
