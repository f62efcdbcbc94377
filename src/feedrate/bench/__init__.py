"""`feedrate bench`: from a dataset to a verified ranking of loaders, each at its best settings.

`api.run_benchmark` is the way in. `scenarios` decides what is run and in which order, `runner` runs
one adapter in processes of its own, `adapters` has one for each library, and `workloads` has the
work that they are given.
"""
