"""Runs the transforms of torchvision, timm and others, and fuses those that it recognises.

`pipeline` walks a transform. It hands each step that `steps` knows to that step's fused form, which
edits a `pending.PendingImage`, and runs any other step as it is.
"""
