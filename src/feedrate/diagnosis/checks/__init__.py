"""Faults that spoil training without an error."""
