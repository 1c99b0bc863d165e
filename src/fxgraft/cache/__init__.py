"""The cache on disk, and the keys of its entries."""
