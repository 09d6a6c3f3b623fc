"""The operator's console: static files that call the public API, and the figures for their charts."""
