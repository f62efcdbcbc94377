"""`feedrate.pack` and `feedrate.pack_tokens`, on this machine or on a Ray cluster."""
