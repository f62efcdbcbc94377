"""Decoding, tiles, fused kernels, and recognising torchvision's transforms."""
