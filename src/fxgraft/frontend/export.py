"""`fg.export`: the graph of `torch.export`, taken through the backend's rewrite stages and put back in its program."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument

from fxgraft._torch import aot, fakes
from fxgraft.backend import Backend, shared_default
from fxgraft.capture.module_calls import module_of
from fxgraft.errors import RequiredRuleError
from fxgraft.frontend.compile import starter_of
from fxgraft.graph import edit, symbols
from fxgraft.graph.meta import WEIGHT, WEIGHT_NAME
from fxgraft.graph.values import attribute, mode_of, value_of
from fxgraft.observer import MatchedSite, Observer, Refusal, Role, Stage
from fxgraft.ops.prepare import PREPARE
from fxgraft.passes.hoist import add_input, hoist_preparations
from fxgraft.patterns.defaults import DefaultRule
from fxgraft.rewrite import Rule
from fxgraft.rewrite.runner import PassError

log = logging.getLogger(__name__)

_Input = tuple[InputSpec, Any]
"""An input of the exported graph, with its value if the program holds it."""


def export(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: Backend | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Export a model for inference as `torch.export.export` does, with the rules applied and the weights prepared.

    The result is for `torch.export.save` and AOTInductor. It holds what `fg.prepare` functions give as buffers, and
    leaves out the weights that only those stand for. Nothing in it is tuned for this machine.

    Args:
        model: A module or a function, or what `fg.compile` returned for one.
        args: Example arguments, as a tuple.
        kwargs: Example keyword arguments.
        backend: An `fg.Backend`, whose passes and lowering count. None is the compiled model's, or the default one.
        dynamic_shapes: As for `torch.export.export`.

    Example:
        >>> program = fg.export(torch.nn.Linear(4, 4), (torch.randn(2, 4),), backend=fg.Backend(fg.int8_rules()))
        >>> y = program.module()(torch.randn(2, 4))
    """
    if (starter := starter_of(model)) is not None:
        model, backend = starter.model, backend or starter.options.backend
    backend = _for_export(shared_default() if backend is None else backend)
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"fg.export takes a module or a function, not {model!r}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of the model's arguments, such as (x,), not a {type(args).__name__}")
    module = model if isinstance(model, nn.Module) else _Calling(model)
    with torch.inference_mode(False), torch.no_grad():
        program = torch.export.export(
            module, tuple(args), dict(kwargs or {}), dynamic_shapes=dynamic_shapes, strict=False
        )
        if any(map(fakes.has_inner_tensors, program.state_dict.values())):
            program = program.run_decompositions({})  # This takes tensor subclasses apart.
        return _with_graph(program, _rewritten(program, backend))


def _for_export(backend: Backend) -> Backend:
    if not isinstance(backend, Backend):
        raise TypeError(f"fg.export takes an fg.Backend, or None for the default one, not {backend!r}")
    if backend.offload is not None:
        raise ValueError("An exported program cannot hold a delegate's code: give fg.export a backend with no offload")
    if backend.post_grad_passes:
        raise ValueError("post_grad_passes run inside Inductor, which fg.export does not run: give them as passes")
    passes = {
        name: rule.for_delegates() if isinstance(rule, DefaultRule) else rule for name, rule in backend.passes.items()
    }
    return backend.replace(passes=passes, compiler="eager", tune=False, lowers_layers_once=False)


class _Calling(nn.Module):
    """Calls a function with its own signature. A method's module is held, so that its weights are the program's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if (owner := module_of(function)) is not None:
            self.model = owner

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        self.forward = forward


class _Finished(Exception):
    """Carries the final graph out of the backend, before anything is compiled."""


class _Rewriting(Observer):
    """Marks an exported program's weights for the rules, and ends the stages at the final graph."""

    def __init__(self, specs: Sequence[InputSpec], mode: fakes.FakeTensorMode, passes: Mapping[str, Any]) -> None:
        self._specs, self._mode, self._passes = specs, mode, passes
        own = [name for name, rule in passes.items() if isinstance(rule, Rule) and not rule.built_in]
        self._idle: dict[str, object] = dict.fromkeys(own, "its pattern is not in the graph")
        """For each rule of the user's that has not fired, why."""

    def stage(self, name: Stage) -> AbstractContextManager[object]:
        """Forbid new guards while passes run, as no other graph could be captured for the sizes that fail them."""
        return symbols.guards_forbidden(self._mode) if name == "rewrite" else nullcontext()

    def lowered(self, graph_module: fx.GraphModule, joint: bool) -> None:
        for node in graph_module.graph.find_nodes(op="placeholder"):
            position = aot.input_position(node)
            if position is not None and self._specs[position].kind is not InputKind.USER_INPUT:
                node.meta.update({WEIGHT: True, WEIGHT_NAME: self._specs[position].target})

    def fired(self, name: str, site: MatchedSite) -> None:
        self._idle.pop(name, None)

    def refused(self, refusal: Refusal) -> None:
        if refusal.rule in self._idle:
            self._idle[refusal.rule] = f"at {refusal.where}, {refusal.reason}"

    def final(self, graph_module: fx.GraphModule, role: Role) -> None:
        for name, reason in self._idle.items():
            if self._passes[name].required:
                raise RequiredRuleError(f"The rule {name} is required, but the exported program has no site: {reason}")
            log.warning("The exported program has no site of the rule %s: %s", name, reason)
        raise _Finished(graph_module)


def _rewritten(program: ExportedProgram, backend: Backend) -> fx.GraphModule:
    """Return the program's graph after the last pass, with the same inputs and outputs."""
    mode = mode_of(program.graph)
    values = [value_of(node) for node in program.graph.find_nodes(op="placeholder")]
    inputs = [value.detach() if torch.is_tensor(value) else value for value in values]
    inputs = [value if isinstance(value, (torch.Tensor, *fakes.SYMBOLIC)) else None for value in inputs]
    backend = backend.replace(observer=_Rewriting(program.graph_signature.input_specs, mode, backend.passes))
    try:
        with fakes.compiling_in(mode):
            backend.compile_graph(program.graph_module, inputs)
    except _Finished as finished:
        (module,) = finished.args
    except PassError as error:
        if not isinstance(error.__cause__, symbols.GuardNeeded):
            raise
        raise ValueError(
            f"The pass {error.name} asks whether {error.__cause__}, which dynamic_shapes leaves open. An exported "
            "program has one graph for all sizes: narrow the range of that dimension, or leave the pass out"
        ) from error
    if not aot.drop_additions(module.graph, len(inputs)):
        raise ValueError("fg.export cannot take a model that reshapes an input in place, or writes to overlapping ones")
    return module


def _with_graph(program: ExportedProgram, module: fx.GraphModule) -> ExportedProgram:
    """Return a program like this one that runs `module`, less the preparations in it."""
    graph, held = module.graph, {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    nodes = graph.find_nodes(op="placeholder")
    inputs = {node: (spec, held.get(spec.target or "")) for node, spec in zip(nodes, specs, strict=True)}
    for node, original in zip(nodes, program.graph.find_nodes(op="placeholder"), strict=True):
        node.meta = original.meta | {"val": value_of(node) if torch.is_tensor(value_of(node)) else value_of(original)}
    _prepare_weights(module, inputs)
    _lift_constants(module, inputs)
    flat = _in_order(module, inputs)
    results: Any = flat.graph.output_node().args[0]
    outputs = [
        replace(spec, arg=replace(spec.arg, name=result.name)) if isinstance(result, fx.Node) else spec
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True)
    ]
    state: dict[bool, dict[Any, Any]] = {True: {}, False: {}}
    for spec, value in inputs.values():
        if spec.kind is not InputKind.USER_INPUT:
            state[spec.kind is InputKind.PARAMETER or bool(spec.persistent)][spec.target] = value
    flat.meta.update(program.graph_module.meta)
    return ExportedProgram(
        root=flat,
        graph=flat.graph,
        graph_signature=ExportGraphSignature([spec for spec, _ in inputs.values()], outputs),
        state_dict=state[True],
        range_constraints=program.range_constraints,
        module_call_graph=program.module_call_graph,
        example_inputs=program.example_inputs,
        constants=state[False],
        verifiers=program.verifiers,
    )


def _prepare_weights(module: fx.GraphModule, inputs: dict[fx.Node, _Input]) -> None:
    """Run each preparation, make its results buffers, and drop the weights that nothing else reads."""
    given = list(inputs)
    for node, (spec, _) in inputs.items():
        node.meta[WEIGHT] = spec.kind is not InputKind.USER_INPUT
    hoisted = hoist_preparations(module)
    added = iter(module.graph.find_nodes(op="placeholder")[len(given) :])
    made: dict[Any, list[fx.Node]] = {}
    sources: set[int] = set()
    for step in hoisted:
        weights = [inputs[given[at]][1] for at in step.weights]
        if (key := (step.recipe, *map(id, weights))) in made:
            for first in made[key]:
                next(added).replace_all_uses_with(first)
            continue
        sources.update(map(id, weights))
        stem = inputs[given[step.weights[0]]][0].target if weights else "constant"
        results = {next(added): value for value in step.recipe.run(*(weight.detach() for weight in weights))[0]}
        for node, value in results.items():
            _hold(inputs, node, InputKind.BUFFER, f"{stem}_prepared", value)
        made[key] = list(results)
    for call in module.graph.find_nodes(op="call_function", target=PREPARE):
        raise ValueError(f"{call.args[1]} cannot be run once for the export, since the model writes to its weight")
    sources -= {id(inputs[node][1]) for node in given if node.users}
    for node in given:
        del node.meta[WEIGHT]
        if id(inputs[node][1]) in sources:
            del inputs[node]


def _lift_constants(module: fx.GraphModule, inputs: dict[fx.Node, _Input]) -> None:
    """Make an input of each tensor that the graph holds."""
    for node in module.graph.find_nodes(op="get_attr"):
        if torch.is_tensor(value := attribute(node)):
            fake = fakes.fresh(value, mode_of(module.graph))
            node.replace_all_uses_with(lifted := add_input(module.graph.find_nodes(op="placeholder")[-1], fake))
            module.graph.erase_node(node)
            _hold(inputs, lifted, InputKind.CONSTANT_TENSOR, "lifted_constant", value)


def _hold(inputs: dict[fx.Node, _Input], node: fx.Node, kind: InputKind, stem: str, value: torch.Tensor) -> None:
    taken = {spec.target for spec, _ in inputs.values()}
    target = next(name for number in range(len(inputs) + 1) if (name := f"{stem}_{number}") not in taken)
    name = f"{'b' if kind is InputKind.BUFFER else 'c'}_{target.replace('.', '_')}"
    inputs[node] = InputSpec(kind, TensorArgument(name), target, True if kind is InputKind.BUFFER else None), value


def _in_order(module: fx.GraphModule, inputs: dict[fx.Node, _Input]) -> fx.GraphModule:
    """Sort the inputs as export has them, and return a copy with these names and no notes of ours on its calls."""
    kinds = [InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR, InputKind.CUSTOM_OBJ]
    graph, owner = fx.Graph(), nn.Module()
    copies: dict[fx.Node, fx.Node] = {}
    for node in sorted(inputs, key=lambda node: [*kinds, InputKind.USER_INPUT].index(inputs[node][0].kind)):
        spec, value = inputs.pop(node)
        copy = copies[node] = graph.placeholder(spec.arg.name)
        copy.target, copy.meta = copy.name, node.meta
        inputs[node] = replace(spec, arg=replace(spec.arg, name=copy.name)), value
    for node in module.graph.nodes:
        if node.op != "placeholder":
            copies[node] = edit.copy_node(node, graph, owner, copies.__getitem__)
            values = {key: node.meta[key] for key in ("val", "unbacked_bindings") if key in node.meta}
            copies[node].meta = edit.provenance(node) | values
    return fx.GraphModule(owner, graph)
