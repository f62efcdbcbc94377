"""ImageDataset, FileDataset and packing: a catalog, its storage, and images."""
