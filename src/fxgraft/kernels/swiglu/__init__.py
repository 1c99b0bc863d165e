"""SwiGLU, `silu(gate) * up`, as one op."""
