"""Data-parallel runs: starting the ranks, what they say to each other, and other nodes."""
