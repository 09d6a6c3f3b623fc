"""Runs the sender and the resolver of each key that this instance owns."""
