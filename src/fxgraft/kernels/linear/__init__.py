"""A linear layer on a CPU."""
