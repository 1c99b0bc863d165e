"""Our own ops, one folder each, with their kernels and rules."""
