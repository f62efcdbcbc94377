"""`feedrate.DataLoader`. docs/architecture.md follows a batch through these files."""
