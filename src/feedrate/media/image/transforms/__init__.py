"""Runs torchvision's transforms, and fuses those that it recognises.

To fuse another transform, add its recogniser to `steps`, and any new loop over pixels to `kernels`.
A fused step must make the same draws from torch's generator as torchvision does.
"""
