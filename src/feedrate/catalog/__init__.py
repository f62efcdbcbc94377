"""Which samples a source holds, their columns, and where their bytes lie.

`sources.open_catalog` offers a location to each of the `formats`, and the first that recognises it
returns a `Catalog`. `targets.targets_of` then turns that catalog's columns into targets.
"""
