"""Whether a replacement brings a backward of its own, and its gradients as a graph."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft._torch import autograd, dispatch, fakes
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import traits
from fxgraft.graph.meta import NEEDS_GRADIENT, TRACED
from fxgraft.graph.symbols import guards_forbidden
from fxgraft.graph.traits import aten
from fxgraft.graph.values import describe, tensors_in, value_of
from fxgraft.lower.tracing import Dialect, trace
from fxgraft.ops.gradient import can_need_gradient, history, is_own_formula, reached_from
from fxgraft.rewrite.compare import Miss
from fxgraft.rewrite.site import Site

log = logging.getLogger(__name__)

Results = Callable[..., Sequence[Tensor]]

_brings_backward: weakref.WeakKeyDictionary[fx.GraphModule, bool] = weakref.WeakKeyDictionary()


def check_joint_site(site: Site, rule: object) -> None:
    """Raise `Miss` if a site of a joint graph would be differentiated otherwise than by its replacement's backward."""
    marked = next((node for node in site.outputs if NEEDS_GRADIENT in node.meta), None)
    if marked is not None and brings_backward(site):
        reasons = marked.meta[NEEDS_GRADIENT]
        raise Miss(marked, f"the replacement's own backward cannot be used here: {reasons.get(rule) or reasons[None]}")


def brings_backward(site: Site) -> bool:
    """Return whether the replacement calls something with a backward formula of the user's, and nothing with none."""
    if site.replacement not in _brings_backward:
        args = [value_of(node) for node in site.replacement.graph.find_nodes(op="placeholder")]
        steps: list[Any] = []

        def probe(*values: Any) -> None:
            with torch.enable_grad():
                leaves = _leaves(values, map(can_need_gradient, values))
                steps.extend(history(tensors_in(site.replacement.meta[TRACED](*leaves))))

        try:
            _traced(probe, args)
        except Exception:  # A kernel with `out=`, say.
            log.debug("The replacement at %s does not run under autograd", site.where, exc_info=True)
        has_own = any(map(is_own_formula, steps))
        gap = next(filter(autograd.stands_for_no_formula, steps), None) if has_own else None
        if gap is not None:
            reason = f"the replacement has a backward only in part: there is no formula behind {gap.name()}"
            log.warning("The backward at %s stays the pattern's, as %s", site.where, reason)
        _brings_backward[site.replacement] = has_own and gap is None
    return _brings_backward[site.replacement]


def replacement_of(site: Site) -> Results:
    """Return the real replacement as a function from the site's `inputs` to its `outputs`, which autograd follows."""
    function, places = site.replacement.meta[TRACED], list(map(site.inputs.index, site.arguments))
    results = [(result.index, result.adjust and differentiable(result.adjust)) for result in site.results]

    def replacement(*inputs: Any) -> list[Tensor]:
        with dispatch.autocast_off():
            values = function(*(inputs[place] for place in places))
        return [adjust(values[index])[0] if adjust else values[index] for index, adjust in results]

    return replacement


def differentiable(lowered: fx.GraphModule) -> Results:
    """Return a function that runs a lowered graph in a way that autograd follows."""

    class Interpreter(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if not isinstance(node.target, OpOverload):
                return super().run_node(node)
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            return call_lowered(node.target, *args, **kwargs)

    return lambda *args: Interpreter(lowered).run(*args)


def call_lowered(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Call an op of a lowered graph under autograd, where strides may differ and `aten::copy` has no derivative."""
    with dispatch.autocast_off():
        if op is aten.copy.default:
            return args[0].detach().clone().copy_(args[1])
        return (aten.reshape.default if op in traits.STRICT_RESHAPES else op)(*args, **kwargs)


def gradient_graph(function: Results, inputs: Sequence[Any], needed: Sequence[bool], results: Any) -> fx.GraphModule:
    """Return a graph from values like `inputs`, and a tangent like each of `results`, to the `needed` gradients."""

    def gradients(*values: Any) -> list[Tensor]:
        given, tangents = _leaves(values[: len(inputs)], needed), values[len(inputs) :]
        wanted = [value for value, need in zip(given, needed, strict=True) if need]
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            pairs = [pair for pair in zip(function(*given), tangents, strict=True) if pair[0].requires_grad]
            outputs, seeds = [output for output, _ in pairs], [seed for _, seed in pairs]
            reached = reached_from(outputs, wanted)
            if lost := [tensor for tensor in wanted if id(tensor) not in reached]:
                raise RuntimeError(f"no gradient reaches the argument {describe(lost[0])}, which needs one")
            found = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True)
        return [torch.zeros_like(tensor) if grad is None else grad for tensor, grad in zip(wanted, found, strict=True)]

    return _traced(gradients, [*inputs, *results])


def _leaves(values: Sequence[Any], needed: Any) -> list[Any]:
    return [value.detach().requires_grad_() if need else value for value, need in zip(values, needed, strict=True)]


def _traced(function: Callable[..., Any], args: Sequence[Any]) -> fx.GraphModule:
    """Trace with no op preserved, as autograd does not follow a stand-in."""
    mode = fakes.mode_of(args)
    with guards_forbidden(mode):
        return trace(function, [fakes.fresh(arg, mode) for arg in args], mode, Dialect()).module
