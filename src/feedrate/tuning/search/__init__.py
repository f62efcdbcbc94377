"""Searches: numbers in, settings out.

A search runs nothing: `ask` proposes settings, and `tell` is given their trial. So it can be tested
on a simulated machine of any size.
"""
