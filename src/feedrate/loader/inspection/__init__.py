"""What the loader can learn about a dataset without running it."""
