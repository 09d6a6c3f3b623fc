"""Publishes the event log to event streams and webhooks."""
