"""Calls of any function that the contracts file allows."""
