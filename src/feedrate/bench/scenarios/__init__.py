"""Decides what is run, and in which order."""
