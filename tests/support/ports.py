"""Loopback ports for servers that are stopped and started again."""

import socket
import sys
from contextlib import contextmanager


@contextmanager
def reserve_port():
    """Yield a free port. On Linux it stays bound, so it is not reassigned while its server is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port
