"""Every key that we put in the `meta` of a node or a module, and the groups of torch's keys that we copy."""

from __future__ import annotations

from torch import fx

ORIGIN = "fxgraft_origin"
"""On a node that a rule added. Its `rule` is that rule's name."""
BACKWARD = "fxgraft_backward"
"""On the nodes of a joint graph that only the backward pass needs."""
FROM_BASE = "fxgraft_from_base"
"""On an offset in a storage that is counted from where a view's base begins."""
OPEN_FLOAT = "fxgraft_float"
"""On a lowered placeholder: the symbolic float that the input stands for."""
CHOSEN_BACKENDS = "fxgraft_chosen_backends"
"""On an attention call that was traced under `sdpa_kernel`: the backends that were enabled."""
HOLDS_COLLECTIVE = "fxgraft_holds_collective"
"""On a custom op that took the place of a collective."""
WEIGHT = "weight"
"""On a placeholder: whether it is a parameter or a buffer. On a block's, also that the graph does not mutate it."""
PREPARED = "fxgraft_prepared"
"""On a placeholder for a prepared tensor."""
WEIGHT_NAME = "weight_name"
"""On a weight's placeholder: its path in the model, such as `layers.0.mlp.up_proj.weight`."""
CACHE = "cache"
"""On a block's module: the cache in which a delegate may keep what it builds."""
FELL_BACK = "fxgraft_fell_back"
"""On an offloaded module: why a block is not where it was planned, if a delegate has failed to compile it."""
DIALECTS = "fxgraft_dialects"
"""On a lowered module: which ops its graph is written in."""
TRACED = "fxgraft_traced"
"""On a traced module: the Python that it was traced from, with the module's own inputs and outputs."""
IN_OWN_BACKWARD = "fxgraft_in_own_backward"
"""On the nodes of a joint graph that come from a replacement which is differentiated by its own backward."""
NEEDS_GRADIENT = "fxgraft_needs_gradient"
"""On a node of a joint graph that a gradient flows through: by rule, why its own backward is not used there."""
RECOMPUTES = "fxgraft_recomputes"
"""On a joint module whose backward may compute again the pointwise results that its matrix products read."""
SAVED_AS = "fxgraft_saved_as"
"""On a large value of a joint graph: a name that it keeps in the forward and the backward graph."""
DONATED = "fxgraft_donated"
"""On an input of a piece that the piece may overwrite."""

# These go under `meta["custom"]`, which tracing hands on to each node that a call lowers to.
OUTSIDE = "fxgraft_outside"
"""On a call that stays outside the compiled pieces."""
PRESERVED = "fxgraft_preserved"
"""On a call of an op that the user named in `preserve`."""
OVERLAPS = "fxgraft_overlaps"
"""On a call that is meant to read what it mutates."""
POSITION = "fxgraft_position"
"""On a node that is traced apart, as a repeated layer's is: its position among the captured nodes."""
HANDED_ON = "fxgraft_handed_on"
"""On a captured call: entries for the `meta` of each node that it lowers to."""

PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack")
"""Torch's keys that say where in the user's model a node came from."""
FOR_PARTITIONER = ("partitioner_tag", "recompute", "ac_graph_id", "seq_nr")
OWN_VALUE = ("val", "example_value", "tensor_meta", "unbacked_bindings", "eager_input_vals", "original_aten")


def set_custom(node: fx.Node, key: str, value: object = True) -> None:
    node.meta["custom"] = node.meta.get("custom", {}) | {key: value}  # Copies of a node share the old dict.


def has_custom(node: fx.Node, key: str) -> bool:
    return key in node.meta.get("custom", ())
