"""Tracing a repeated layer once."""
