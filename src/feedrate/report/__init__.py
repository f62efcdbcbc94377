"""Terminal, notebook and HTML views of records."""
