"""Keeps the engine in place under frameworks that rebuild or replace a loader."""
