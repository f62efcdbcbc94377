"""Compiled code that reads and rewrites JPEG bitstreams. The terms are those of ITU-T T.81."""
