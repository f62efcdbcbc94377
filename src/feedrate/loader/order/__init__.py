"""Which keys and seeds each batch has, and checkpoints of that."""
