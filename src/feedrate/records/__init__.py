"""The frozen result types, and their versioned JSON."""
