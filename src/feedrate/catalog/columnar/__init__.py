"""Reads any row of Parquet and Arrow files in place.

`table.ColumnarTable` joins the files, and fetches, caches and decodes for them. `parquet/` and
`arrow` only say where a column's bytes lie and how they are decoded, through `base.TableFile`.
These modules import pyarrow, so other parts of the catalog import them only when needed.
"""
