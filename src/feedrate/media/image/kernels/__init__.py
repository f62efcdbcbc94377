"""Compiled loops over pixels, one operation a file. They take arrays, and draw nothing."""
