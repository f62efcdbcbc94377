"""The S3 that a remote run reads from: our own server behind an emulated network, or a bucket."""
