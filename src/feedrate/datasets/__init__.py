"""feedrate's datasets and their samplers.

`base.CatalogDataset` joins a catalog (which samples exist) to a `reading.SampleReader` (their
bytes). `ImageDataset` and the subclasses of `media.MediaDataset` add the decoding. They meet the
loader only through `feedrate.protocols`.
"""
