"""Where bytes come from, and where feedrate keeps its own."""
