"""feedrate's datasets, their samplers and `pack`.

`base.CatalogDataset` joins a catalog (which samples exist) to a `reading.SampleReader` (their
bytes). `ImageDataset` and `FileDataset` add the decoding. They meet the loader only through
`feedrate.protocols`.
"""
