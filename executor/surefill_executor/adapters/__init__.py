"""Adapters turn a request into a call, once, at intake."""
