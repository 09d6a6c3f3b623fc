"""Orders, books and reservations, and every decision about them. Nothing here does I/O or reads a clock."""
