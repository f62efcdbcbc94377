"""Runs one adapter."""
