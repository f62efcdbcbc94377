"""Makes one batch from a dataset. The same code runs in the main process and in every worker."""
