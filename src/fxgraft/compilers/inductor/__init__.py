"""Inductor as a compiler of pieces."""
