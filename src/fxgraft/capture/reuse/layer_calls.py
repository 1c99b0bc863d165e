"""The arguments and the result of one call of a module, as Dynamo holds them while it captures."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationNew, VariableTracker
from torch._dynamo.variables.lazy import LazyVariableTracker

from fxgraft._torch import fakes

SEQUENCES = (variables.TupleVariable, variables.ListVariable)


class NotReusable(Exception):
    """A layer must be traced. The message says why."""


def modes(output: Any) -> Hashable:
    """Return the state that ops behave by, and that a `with` block in the model can change."""
    return (
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        torch.is_inference_mode_enabled(),
        torch._C._are_functorch_transforms_active(),
        tuple(map(id, output.root_tx.symbolic_torch_function_state.mode_stack)),
        repr(fx.traceback.get_current_meta().get("custom")),
    )


class TracedLayout:
    """Holds what a traced op can tell of a value. Sizes compare by what is known of them at that time."""

    def __init__(self, value: Any) -> None:
        self.is_dense = type(value) is fakes.FakeTensor and value.layout == torch.strided and value.constant is None
        self._kind: Any = id(value) if isinstance(value, torch.Tensor) else type(value)
        self._numbers: tuple[Any, ...] = () if isinstance(value, torch.Tensor) else (value,)
        if self.is_dense:
            self._kind = value.dtype, value.device, value.requires_grad, value.is_conj()
            self._numbers = (*value.shape, *value.stride(), value.storage_offset())

    def __eq__(self, other: Any) -> bool:
        mine, others = (list(map(fakes.to_sympy, layout._numbers)) for layout in (self, other))
        return self._kind == other._kind and mine == others

    def guard_equal(self, other: TracedLayout) -> None:
        """Guard that the two stay equal, if they are in this call."""
        pairs = list(zip(self._numbers, other._numbers, strict=False))
        if all(fakes.hint(a) is not None and fakes.hint(a) == fakes.hint(b) for a, b in pairs):
            all(a == b for a, b in pairs)


def version(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def last_node(graph: fx.Graph) -> fx.Node | None:
    return next(iter(reversed(graph.nodes)), None)


def nodes_after(graph: fx.Graph, last: fx.Node | None) -> list[fx.Node]:
    later = itertools.takewhile(lambda node: node is not last and node.op != "placeholder", reversed(graph.nodes))
    return list(later)[::-1]


class Arguments:
    """Flattens a call's arguments. In a later call, only tensors and sizes may be others, and constants equal ones."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], opens_dicts: bool = False) -> None:
        self.containers: list[int] = []
        """The id of each tuple, list or dict that the traced code made, and that is taken apart here."""
        self.leaves: list[VariableTracker] = []
        self._kinds = (*SEQUENCES, variables.ConstDictVariable) if opens_dicts else SEQUENCES
        self._names, self._trees = list(kwargs), list(map(self._flatten, [*args, *kwargs.values()]))
        self._layouts = {node: TracedLayout(node.meta.get("example_value")) for node in self.nodes}

    def _flatten(self, variable: Any) -> Any:
        variable = variable.unwrap()
        kind = type(variable)
        if kind not in self._kinds or variable.source is not None or getattr(variable, "user_cls", dict) is not dict:
            self.leaves.append(variable)
            return len(self.leaves) - 1
        self.containers.append(id(variable))
        if kind in SEQUENCES:
            return kind, list(map(self._flatten, variable.items))
        return kind, {key: self._flatten(value) for key, value in variable.items.items()}

    def rebuild(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return `args` and `kwargs` made of new containers, with other leaves."""

        def build(tree: Any) -> Any:
            if isinstance(tree, int):
                return leaves[tree]
            kind, parts = tree
            items = list(map(build, parts)) if kind in SEQUENCES else {key: build(parts[key]) for key in parts}
            return kind(items, mutation_type=None if kind is variables.TupleVariable else ValueMutationNew())

        built, positional = list(map(build, self._trees)), len(self._trees) - len(self._names)
        return built[:positional], dict(zip(self._names, built[positional:], strict=True))

    @property
    def nodes(self) -> list[fx.Node]:
        return [node for leaf in self.leaves if (node := node_of(leaf)) is not None]

    def require_unchanged(self) -> None:
        """Raise `NotReusable` if the call has changed a layout. Note the inputs that it was the first to read."""
        for node in self.nodes:
            now = TracedLayout(node.meta.get("example_value"))
            if self._layouts.setdefault(node, now) != now:
                raise NotReusable("it changes the shape of an argument, or makes it need a gradient")

    def guard_equal(self, later: Arguments) -> None:
        for mine, other in zip(self.nodes, later.nodes, strict=False):
            self._layouts[mine].guard_equal(later._layouts[other])

    def renaming(self, later: Arguments, pinned: Collection[fx.Node]) -> dict[fx.Node, fx.Node]:
        """Return which of a later call's nodes stands for each of this one's."""
        if (self._names, self._trees) != (later._names, later._trees):
            raise NotReusable("it takes other arguments than an earlier one")
        pairs = []
        for mine, other in zip(self.leaves, later.leaves, strict=True):
            node, other_node = node_of(mine), node_of(other)
            if node is not None and other_node is not None:
                same = self._layouts[node] == TracedLayout(other_node.meta.get("example_value"))
                same &= mine.python_type() is other.python_type() and (node is other_node or node not in pinned)
                pairs.append((node, other_node))
            else:
                same = _is_same(mine.unwrap(), other.unwrap())
            if not same:
                raise NotReusable("an argument has another value, dtype, shape or strides than for an earlier one")
        if not len(set(pairs)) == len({node for node, _ in pairs}) == len({node for _, node in pairs}):
            raise NotReusable("one tensor is passed for two arguments")
        return dict(pairs)


def is_constant(variable: Any) -> bool:
    """Test for a constant without `isinstance`, which would have Dynamo look at a lazy value and guard it."""
    return issubclass(type(variable), variables.ConstantVariable)


def is_inert(variable: VariableTracker) -> bool:
    """Return whether a variable is a constant or a tensor, and so leads to no other object."""
    if issubclass(type(variable), LazyVariableTracker):
        return variable.peek_type() in (bool, int, float, str, type(None), torch.Tensor)  # type: ignore[attr-defined]
    return is_constant(variable) or node_of(variable) is not None


def is_iterator(variable: VariableTracker) -> bool:
    """Return whether a variable is an iterator, most kinds of which Dynamo advances without noting a mutation."""
    return any("Iterator" in base.__name__ or "GeneratorObject" in base.__name__ for base in type(variable).__mro__)


def node_of(variable: VariableTracker) -> fx.Node | None:
    variable = variable.unwrap()
    return variable.as_proxy().node if type(variable) in (variables.TensorVariable, variables.SymNodeVariable) else None


def source_of(node: fx.Node) -> Any:
    return node.meta["grapharg"].source if "grapharg" in node.meta else None


def _is_same(first: Any, second: Any) -> bool:
    if issubclass(type(first), LazyVariableTracker) or issubclass(type(second), LazyVariableTracker):
        return first.source is not None and first.source == second.source
    if is_constant(first) and is_constant(second):
        return type(first.value) is type(second.value) and repr(first.value) == repr(second.value)
    return first is second


class LayerResult:
    """Holds a layer's result: tuples and lists of constants, of arguments, and of tensors with their own storage."""

    def __init__(self, result: Any, own: Collection[fx.Node], inputs: Sequence[fx.Node], arguments: Arguments) -> None:
        self._passed = {id(leaf.unwrap()): at for at, leaf in enumerate(arguments.leaves)}
        self._result = Arguments([result], {})
        given = fakes.tree_leaves([node.meta.get("example_value") for node in inputs])
        self._storages = {fakes.storage_of(value) for value in given if isinstance(value, torch.Tensor)}
        made: list[Any] = [leaf for leaf in self._result.leaves if id(leaf) not in self._passed]
        made = [leaf for leaf in made if not (is_constant(leaf) and leaf.source is None)]
        containers = self._result.containers
        are_new = len(set(containers).difference(arguments.containers)) == len(containers)
        if not are_new or not all(type(leaf) is variables.TensorVariable and leaf.proxy.node in own for leaf in made):
            raise NotReusable("it returns something other than new tensors and constants in tuples or lists")
        self._nodes = {id(leaf): leaf.proxy.node for leaf in made}
        self._tensors = {
            node: self._checked(node.meta["example_value"]) for node in dict.fromkeys(self._nodes.values())
        }

    def _checked(self, value: Any) -> torch.Tensor:
        """Return a copy of a new, dense tensor, as later code may change the shape of the tensor itself."""
        if not TracedLayout(value).is_dense or value.is_conj() or 0 in map(fakes.to_sympy, value.stride()):
            raise NotReusable("it returns a tensor that is not dense")
        if fakes.storage_of(value) in self._storages or fakes.to_sympy(value.storage_offset()) != 0:
            raise NotReusable("it returns a view of an input, or of another output")
        self._storages.add(fakes.storage_of(value))
        return _like(value)

    def rebuild(self, tx: Any, nodes: Mapping[fx.Node, fx.Node], arguments: Arguments) -> VariableTracker:
        tensors = {node: tensor_variable(tx, nodes[node], value) for node, value in self._tensors.items()}
        stands_for = {key: arguments.leaves[at] for key, at in self._passed.items()}
        stands_for |= {key: tensors[node] for key, node in self._nodes.items()}
        return self._result.rebuild([stands_for.get(id(leaf), leaf) for leaf in self._result.leaves])[0][0]


def tensor_variable(tx: Any, node: fx.Node, like: torch.Tensor) -> VariableTracker:
    """Return a variable for a copied node, with a fake tensor of its own."""
    from torch._dynamo.variables.builder import construct_tensor_variable

    proxy = fx.Proxy(node, tx.output.root_tracer)
    return construct_tensor_variable(variables.TensorVariable, tx, proxy, _like(like), None, {})


def _like(value: Any) -> torch.Tensor:
    with value.fake_mode, fakes.guards_ignored(value.fake_mode):
        made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        if value.requires_grad:
            with torch.enable_grad():
                made.copy_(torch.empty_like(made, requires_grad=True))
    return made
