"""Decodes and transforms images, and decodes only the pixels that the result needs.

`decoding` opens bytes as a `lazy.LazyImage`, and `encoding` makes the records of a pack.
`transforms` runs torchvision's steps on a lazy image. `jpeg` and `kernels` hold the compiled code,
which works on arrays and knows nothing of torch.
"""
