"""Decides what a benchmark runs, and in which order.

`planning` turns the options into a plan, and `schedule` carries it out. The local, cold, filtered,
ranks and shuffle scenarios take turns in its rounds. `paper` and `remote` follow, with their own.
"""
