"""The user's own code as the work to benchmark.

`capture` takes a `snapshot` of the user's loader, and keeps it in a `store` in memory. A `survey`
in a fresh process records what that loader delivers, by `tracing` it. Each library then runs the
`workload`, and `verification` compares its trace with that record.
"""
