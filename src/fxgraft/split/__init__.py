"""Cutting a graph at named ops."""

from fxgraft.split.cut import split_graph
from fxgraft.split.marks import is_outside, mark, runs_between

__all__ = ["is_outside", "mark", "runs_between", "split_graph"]
