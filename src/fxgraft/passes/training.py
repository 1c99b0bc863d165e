"""`fg.training_rules()`, which save memory in a training step."""

from __future__ import annotations

from torch import fx

from fxgraft import patterns
from fxgraft.graph.meta import RECOMPUTES
from fxgraft.kernels.linear_cross_entropy.op import in_chunks
from fxgraft.rewrite import Pass, Rule


def recompute_activations(graph: fx.Graph) -> None:
    """Have the backward pass compute a pointwise result again, where its inputs are saved anyway.

    Left alone, the partitioner saves each such value that a matrix product reads, such as a norm's or a SwiGLU's.
    """
    if graph.owning_module is not None:
        graph.owning_module.meta[RECOMPUTES] = True


def training_rules() -> list[Pass]:
    """Return a rule and a pass that save memory in training.

    The pass has fewer activations saved. The rule computes a language model's loss without holding all its logits. The
    model must not return them, which `fg.compile(model, drop_in_training=["logits"])` sees to.

    >>> backend = fg.Backend([*fg.training_rules(), *fg.default_rules()])
    """
    return [Rule(patterns.linear_cross_entropy, in_chunks), recompute_activations]
