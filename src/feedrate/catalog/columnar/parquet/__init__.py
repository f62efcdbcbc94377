"""Parquet, read by the page or by the value.

pyarrow reads whole row groups only. So `file` finds the pages, `decoding` hands pyarrow a small
file made of a few of them, and `values` finds single values in pages that are not compressed.
The field numbers in these modules are those of the format's `parquet.thrift`.
"""
