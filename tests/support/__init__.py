"""Real processes, real stores, and proxies that put faults between them."""
