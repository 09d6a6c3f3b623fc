"""Decisions: pure functions over frozen values, with the clock passed in."""
