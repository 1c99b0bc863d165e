"""Linear layers with int8 weights."""
