"""Cutting a graph into pieces: at named ops, and between repeated layers."""
