"""`feedrate.Dataset`.

`opening` turns a location into `catalog.rows.Rows`: a table in Parquet or Arrow, `records` in JSON
or CSV, or the `samples` of any other format. `dataset` opens their media and applies the transform.
"""
