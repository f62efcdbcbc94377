"""Tuning the stock torch DataLoader."""
