"""Choosing kernels by measurement."""
