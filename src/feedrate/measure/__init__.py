"""The instruments that `bench`, `tune`, `diagnose` and "auto" share, so that they agree."""
