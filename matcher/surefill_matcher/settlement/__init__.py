"""Posts reservations to the executor, and books their outcomes."""
