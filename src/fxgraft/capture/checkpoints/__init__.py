"""Keeping a model that trains with activation checkpointing in one graph.

A graph break costs most there: torch runs a checkpoint that Dynamo cannot trace with Dynamo off, so no rule fires in
any layer. Each hook takes away one cause of a break, on the objects of one capture alone.
"""

from __future__ import annotations

from typing import Any

import torch

from fxgraft.capture.checkpoints import log_calls, new_leaves, restored_state


def avoid_breaks(context: Any) -> None:
    """Hook into a trace that has not begun, if it records gradients. `context` is as for `comptime`."""
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if torch.is_grad_enabled() and "subtracer" not in vars(output):
        restored_state.allow(output)
        log_calls.put_off(output)
        new_leaves.drop_if_unseen(output)
