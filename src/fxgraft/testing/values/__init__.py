"""Comparing, copying and widening values."""
