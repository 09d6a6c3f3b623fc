"""The venue and the Batcher: compiled artifacts and Python bindings."""
