"""Honest and dishonest traders in one market whose conditions change. Run it with `python -m`."""
