"""Turns the bytes of a sample into tensors. Each kind of sample has a sub-package."""
