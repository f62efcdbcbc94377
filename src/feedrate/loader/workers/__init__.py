"""Runs a `Fetcher` somewhere: in the main process, in threads or in processes."""
