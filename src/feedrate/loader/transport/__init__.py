"""Carries a batch out of a worker: shared buffers, collating into them, and messages."""
