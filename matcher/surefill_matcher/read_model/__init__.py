"""Reads the store, and converts domain values to wire models."""
