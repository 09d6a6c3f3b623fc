"""Loads `MARKETS_FILE`, and reloads it when it changes."""
