"""A residual add and the RMS norm of its sum, as one op."""
