"""`feedrate.TokenDataset`.

`opening` turns a source into `files.TokenFiles`, and has text tokenised on the way. `packing` says
which pieces of those files make each sequence, `reading` copies them into a batch, and `dataset`
joins the three. Only `dataset` imports torch.
"""
