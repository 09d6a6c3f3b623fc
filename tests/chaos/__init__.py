"""Runs real processes under random faults and audits them against the chain. See `--help`."""
