"""Infrastructure shared by both services."""
