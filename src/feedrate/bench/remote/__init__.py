"""`bench --remote`: the same loaders again, reading from S3."""
