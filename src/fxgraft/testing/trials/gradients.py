"""A backward of the user's against the one that autograd derives, on the same real inputs and random tangents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from fxgraft.graph import effects, op_name
from fxgraft.graph.values import describe
from fxgraft.testing.trials.audit import Fault
from fxgraft.testing.trials.evaluate import with_tangents
from fxgraft.testing.trials.trial import Trial


def gradient_trial(before: fx.GraphModule, after: fx.GraphModule, inputs: Sequence[Any]) -> Trial | None:
    """Return the trial of two graphs of gradients, for a site's inputs; None if a tangent's size is not known."""
    given = with_tangents(before.graph, inputs)
    return None if given is None else Trial(before, after, given)


def in_backward(fault: Fault, trial: Trial, forward: fx.GraphModule, needed: Sequence[bool]) -> str:
    """Return the sentence for a fault of a `gradient_trial`, which names the ops that only the backward calls."""
    assert isinstance(trial.after, fx.GraphModule)
    own, shared = ({op_name(node) for node in filter(effects.is_custom, m.graph.nodes)} for m in (trial.after, forward))
    kernels = sorted(name for name in own - shared if not name.startswith("fxgraft_backward::"))
    places, sentence = [at for at, need in enumerate(needed) if need], fault.sentence
    if fault.measure is not None and fault.index < len(places):
        at = places[fault.index]
        sentence = f"the gradient of input {at}, {describe(trial.inputs[at])}, {fault.measure.fault}"
    calls = f", which calls {' and '.join(kernels)}" if kernels else ""
    return f"in its own backward{calls}, {sentence}"
