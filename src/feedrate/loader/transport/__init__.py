"""Carries a batch from a worker to the caller: shared buffers, collating into them, messages."""
