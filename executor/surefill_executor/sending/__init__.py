"""Simulates, signs and broadcasts transactions."""
