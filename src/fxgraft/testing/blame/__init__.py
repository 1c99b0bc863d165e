"""Finding what went wrong first, and cutting it down to a few ops."""
