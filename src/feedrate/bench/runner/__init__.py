"""Runs one adapter on a workload: installs, converts, tunes, verifies and times it.

`client.AdapterClient` works in the supervising process, which imports no torch. For each job it
starts `child` in the adapter's environment, where `adapter_runner.AdapterRunner` does the work.
`protocol` has what passes between the two. Nothing here knows what a sample is.
"""
