"""Stores callers' requests, and waits for their outcomes."""
