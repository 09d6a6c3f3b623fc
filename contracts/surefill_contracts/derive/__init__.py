"""The interface of Derive's v2 contracts."""
