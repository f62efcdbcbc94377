"""Reads bytes from a disk or an object store, and caches them.

`location.open_location` turns a path or a URL into a `base.Storage`. That is a `LocalStorage`, or a
`RemoteStorage` over one of the `stores`.
"""
