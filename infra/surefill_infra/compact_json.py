"""JSON encoding for values that are retained in memory."""

import orjson


def encode_json(value: object) -> bytes:
    """Return an exact-size copy, since each result of orjson retains a buffer of at least 4 kB."""
    return bytes(memoryview(orjson.dumps(value)))
