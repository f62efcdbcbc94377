"""Compiled loops over pixels. They take arrays of height x width x RGB, and draw nothing.

A kernel repeats the arithmetic of the library whose step it replaces, down to the precision and the
order of its operations. One level's difference would grow in a later step such as solarising.
"""
