"""Which samples exist, and their labels: class folders, manifests and COCO files."""
