"""Keeping a model that trains with activation checkpointing in one graph.

A graph break costs most there: torch runs a checkpoint that Dynamo cannot trace with Dynamo off, so no rule fires in
any layer. Each hook takes away one cause of a break, on the objects of one capture alone.
"""

from __future__ import annotations

from typing import Any

import torch

from fxgraft.capture.checkpoints import log_calls, new_leaves, restored_state


def avoid_breaks(tx: Any) -> None:
    """Hook into a trace that has not begun, if it records gradients."""
    if torch.is_grad_enabled():
        restored_state.allow(tx.output)
        log_calls.put_off(tx.output)
        new_leaves.drop_if_unseen(tx.output)
