"""Reads, decodes and rewrites JPEG bitstreams. The terms are those of ITU-T T.81.

`header` parses, `huffman` reads coefficients from a `bitstream`, `decoder` makes pixels of them
with `simd`, and `tiles` writes and searches a pack's index. Python allocates every array, since
that keeps the kernels quick to compile.
"""
