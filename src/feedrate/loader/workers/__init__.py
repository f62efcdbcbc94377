"""Where batches are made: in the caller, in threads or in processes."""
