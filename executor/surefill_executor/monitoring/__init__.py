"""What an operator sees: the status, alerts and metrics."""
