"""The work that loaders are given."""
