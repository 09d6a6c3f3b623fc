"""Reads the journal, and converts its values to wire models."""
