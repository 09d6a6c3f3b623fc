"""Leader election, and the periodic tasks of the active matcher."""
