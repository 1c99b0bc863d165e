"""Kernels of our own, which the tuner times beside those of torch."""
