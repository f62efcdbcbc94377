"""The transforms that can be fused, a file for each family.

To fuse another, add its `base.FusedStep` to its family's `STEPS`, any new loop over pixels to
`kernels`, and a case to the tests that compare each step with its library.
"""
