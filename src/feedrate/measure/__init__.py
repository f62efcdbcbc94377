"""Machine limits, the timing loop, process-tree CPU and memory, and statistics."""
