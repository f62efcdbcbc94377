"""Loaders of other libraries that run the dataset, sampler and collate function of a DataLoader.

`feedrate bench` times these very classes, and its verdict imports one if that library wins. Each
needs only `base`, torch and its library, so the two files can be copied into a project.
"""
