"""Searches (numbers in, settings out), the trials that feed them, and remembered results."""
