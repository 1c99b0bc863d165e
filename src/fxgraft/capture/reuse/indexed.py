"""Calls such as `cache.update(keys, values, self.layer_idx)`, by which equal layers reach state that is their own.

Such a call is traced for each layer, between the copied parts. That is sound while the rest of the layer sees nothing
of it but its result: it reads neither the index nor the object, and the call sees nothing of what the layer has set.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.lazy import LazyVariableTracker

from fxgraft.capture import sources
from fxgraft.capture.reuse import layer_calls
from fxgraft.capture.reuse.layer_calls import Arguments, NotReusable
from fxgraft.capture.reuse.mutations import Mutations, holds_attributes_only


def is_index(variable: Any) -> bool:
    """Return whether a variable is an integer that was read from somewhere, and has not been looked at yet."""
    return _is_unread(variable, int)


def _is_unread(variable: Any, kind: type) -> bool:
    lazy = issubclass(type(variable), LazyVariableTracker) and not variable.is_realized()
    return lazy and variable.peek_type() is kind


@dataclass(frozen=True, eq=False)
class Route:
    """Tells how a layer gets at a call's object: that is its argument `root`, or else that argument's attribute."""

    root: VariableTracker
    attribute: str | None = None

    @staticmethod
    def to(owner: VariableTracker, arguments: Arguments, mutations: Mutations) -> Route | None:
        if not holds_attributes_only(owner):
            return None
        roots = [root for leaf in arguments.leaves if holds_attributes_only(root := leaf.unwrap())]
        routes = [Route(root) for root in roots]
        routes += [Route(root, name) for root in roots for name in mutations.objects_in(root)]
        return next((route for route in routes if route.leads_to(owner, mutations)), None)

    def leads_to(self, owner: VariableTracker, mutations: Mutations) -> bool:
        return owner is (self.root if self.attribute is None else mutations.objects_in(self.root).get(self.attribute))


def is_method_of(function: Any, owner: VariableTracker) -> bool:
    return type(function) is variables.UserMethodVariable and function.self_args()[0].unwrap() is owner


class IndexedCall:
    """Stands for one such call. `args` begin with the object, and `indices` are among them."""

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], indices: Sequence[Any], route: Route
    ) -> None:
        self._function, self._args, self._kwargs, self.route = function, args, kwargs, route
        self.owner, self.indices = args[0].unwrap(), {id(index): index.source for index in indices}
        for leaf in Arguments(args, kwargs, opens_dicts=True).leaves:
            if _is_unread(leaf, bool):  # Such as a default that is passed on. Its guard makes it a constant.
                leaf.realize()
        self._arguments = Arguments(args, kwargs, opens_dicts=True)
        self.examples: dict[fx.Node, Any] = {node: node.meta.get("example_value") for node in self._arguments.nodes}

    def run(self, tx: Any, mutations: Mutations) -> VariableTracker:
        """Trace the call with bare numbers for the indices, so that only the layer's own reads guard them."""

        def bare(value: Any) -> Any:
            return variables.ConstantVariable.create(value.peek_value()) if id(value) in self.indices else value

        args, kwargs = list(map(bare, self._args)), {name: bare(value) for name, value in self._kwargs.items()}
        first_mutation, first_read = len(mutations.log), len(mutations.attributes_read)
        self.last_before, self._before = layer_calls.last_node(tx.output.graph), self._tensors()
        self._modes, self.module_stack = layer_calls.modes(tx.output), tuple(tx.nn_module_stack.items())
        result = type(tx).inline_user_function_return(tx, self._function, args, kwargs)
        for leaf in filter(layer_calls.is_inert, Arguments([result], {}).leaves):
            leaf.realize()  # A copied layer does not look at what it is given, so that would stay unread.
        self._mutations = range(first_mutation, len(mutations.log))
        self._reads = range(first_read, len(mutations.attributes_read))
        self.nodes, self.result = layer_calls.nodes_after(tx.output.graph, self.last_before), Arguments([result], {})
        return result

    def _tensors(self) -> list[Any]:
        return [(layer_calls.TracedLayout(value), layer_calls.version(value)) for value in self.examples.values()]

    def require_apart(self, mutations: Mutations, set_by_layer: Collection[int], calls: Sequence[IndexedCall]) -> None:
        """Raise `NotReusable` if the call mutated an argument or the way to an object, or read what the layer sets."""
        mutated = {id(mutations.log[at]) for at in self._mutations}
        if any(call.route.attribute is not None and id(call.route.root) in mutated for call in calls):
            raise NotReusable(f"{self._function.get_name()} changes an object whose attribute the layer reads")
        if self._before != self._tensors() or not mutated.isdisjoint(self._arguments.containers):
            raise NotReusable(f"an argument of {self._function.get_name()} is changed")
        if any(id(mutations.attributes_read[at][0]) in set_by_layer for at in self._reads):
            raise NotReusable(f"{self._function.get_name()} reads what the layer has set")

    def require_repeatable(self, arguments: Arguments, own: Collection[fx.Node], modes: Hashable) -> None:
        """Raise `NotReusable` unless all that the call takes and gives has a counterpart in a later layer."""
        given = {id(leaf.unwrap()) for leaf in arguments.leaves}

        def is_known(leaf: Any) -> bool:
            made = type(leaf) is variables.TensorVariable and leaf.proxy.node in own
            return id(leaf.unwrap()) in given or leaf is self.owner or layer_calls.is_constant(leaf) or made

        def is_new(leaf: Any) -> bool:
            node = layer_calls.node_of(leaf)
            return node is not None and (node in self.nodes or sources.is_argument(layer_calls.source_of(node)))

        self.result.require_unchanged()
        if not (
            self._modes == modes
            and id(self.route.root) in given
            and all(id(leaf) in self.indices or is_known(leaf) for leaf in self._arguments.leaves)
            and all(layer_calls.TracedLayout(value).is_dense for node, value in self.examples.items() if node in own)
            and all(is_known(leaf.unwrap()) or is_new(leaf) for leaf in self.result.leaves)
        ):
            raise NotReusable(f"its call of {self._function.get_name()} cannot be made for another layer")

    def again(self, stands_for: Callable[[Any], Any]) -> IndexedCall:
        """Return the same call for another layer."""
        leaves = self._arguments.leaves
        made = {key: stands_for(leaf) for key, leaf in {id(leaf): leaf for leaf in leaves}.items()}
        args, kwargs = self._arguments.rebuild([made[id(leaf)] for leaf in leaves])
        return IndexedCall(self._function, args, kwargs, [made[key] for key in self.indices], self.route)


def owners_of(calls: Sequence[IndexedCall]) -> set[int]:
    return {id(owner) for call in calls for owner in (call.owner, call.route.root)}


def apart_from(
    calls: Sequence[IndexedCall], mutations: Mutations, first_mutation: int, first_read: int
) -> tuple[list[Any], list[tuple[Any, str]]]:
    """Return what a layer has mutated and read outside its indexed calls, whose objects it must not have used."""
    owners, routes = owners_of(calls), {(id(call.route.root), call.route.attribute) for call in calls}
    changed = _outside(mutations.log, first_mutation, [call._mutations for call in calls])
    read = _outside(mutations.attributes_read, first_read, [call._reads for call in calls])
    if not owners.isdisjoint(map(id, changed)):
        raise NotReusable("it changes an object that it also passes its index to")
    for owner, name in read:
        if id(owner) in owners and (id(owner), name) not in routes and not _is_method(owner.value, name):
            raise NotReusable(f"it reads {name} of a {type(owner.value).__name__} that it also passes its index to")
    return changed, read


def _is_method(value: Any, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(value, name, None)) and name not in getattr(value, "__dict__", ())


def _outside(entries: Sequence[Any], first: int, spans: Sequence[range]) -> list[Any]:
    return [entries[at] for at in range(first, len(entries)) if not any(at in span for span in spans)]
