"""Compiling pieces, choosing their kernels, and running them."""
