"""Dynamo's sources: the Python expressions by which a frame reaches each value that it read."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch._dynamo.source import NNModuleSource
from torch._guards import ChainedSource, Source

from fxgraft._torch.fakes import storage_address
from fxgraft.cache.library_digest import library_key


@functools.cache
def helpers() -> dict[str, Any]:
    """Return the names that such an expression, or a guard on sizes, may use beside `L` and `G`."""
    from torch._dynamo.guards import _get_closure_vars
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    own = {"___group_facts": group_facts, "___library_key": library_key, "___storage": storage_address}
    return {**SYMPY_INTERP, **_get_closure_vars(), **own}


def is_process_group(value: Any) -> bool:
    return type(value).__name__ == "ProcessGroup" and type(value).__module__.startswith("torch.")


def group_facts(group: Any) -> tuple[str, str, int, int]:
    """Return all of a process group that a graph may have built in."""
    return group.group_name, group.name(), group.rank(), group.size()


def step(source: Source) -> tuple[Source | None, str]:
    """Return the source's base, if it has one, and its expression with `{0}` for the base."""
    if not isinstance(source, ChainedSource):
        return None, source.name.replace("{", "{{").replace("}", "}}")
    template = source._name_template
    return source.base, "{0}.__dict__" if template == "dict({0}.__dict__)" else template


def root(source: Source) -> Source:
    return source.get_base() if isinstance(source, ChainedSource) else source


def is_argument(source: Source | None) -> bool:
    """Return whether the value is reached through an argument of the call, and not through the model or a global."""
    return source is not None and getattr(root(source), "local_name", None) in ("args", "kwargs")


def is_local(source: Source) -> bool:
    return hasattr(root(source), "local_name")


def unwrapped(source: Source) -> Source:
    """Return a source without the marks which say that its value is a module."""
    return unwrapped(source.base) if isinstance(source, NNModuleSource) else source


class Evaluator:
    """Evaluates expressions in one frame."""

    def __init__(self, frame_locals: Mapping[str, Any], frame_globals: Mapping[str, Any]) -> None:
        self._scope = {**helpers(), "L": frame_locals, "G": frame_globals}
        self._functions: dict[str, Callable[[Any], Any]] = {}
        self._values: dict[Source, Any] = {}

    def clear(self) -> None:
        """Forget the frame, and all that was read from it."""
        self._scope.clear()
        self._values.clear()

    def apply(self, template: str, base: Any) -> Any:
        if template not in self._functions:
            self._functions[template] = types.FunctionType(_code_for(template), self._scope)
        return self._functions[template](base)

    def value(self, source: Source) -> Any:
        if source not in self._values:
            base, template = step(source)
            self._values[source] = self.apply(template, None if base is None else self.value(base))
        return self._values[source]


@functools.lru_cache(maxsize=4096)
def _code_for(template: str) -> types.CodeType:
    return eval(f"lambda base: {template.format('base')}").__code__


class Move:
    """Turns the sources that go through `old` into ones that go through `new`. Others stay as they are."""

    def __init__(self, old: Source, new: Source) -> None:
        self._moved = {old: new}

    def __call__(self, source: Source) -> Source:
        if not isinstance(source, ChainedSource):
            return self._moved.get(source, source)
        if (moved := self._moved.get(source)) is None:
            parts = {name: part for name, part in vars(source).items() if isinstance(part, Source)}
            changes: Any = {name: new for name, part in parts.items() if (new := self(part)) is not part}
            moved = self._moved[source] = dataclasses.replace(source, **changes) if changes else False  # type: ignore[assignment]
        return moved or source


def under(ancestor: Source) -> Callable[[Source | None], bool]:
    """Return a test for the sources that go through `ancestor`."""

    @functools.cache
    def is_under(source: Source | None) -> bool:
        return source == ancestor or (isinstance(source, ChainedSource) and is_under(source.base))

    return is_under


def module_path(expression: str) -> str:
    """Return a source's name as a node's `nn_module_stack` has it."""
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", expression)


def describe(expression: str) -> str:
    """Return a source's name as a user would write it."""
    text = re.sub(r"G\['__import_(\w+)'\]", lambda found: found[1].replace("_dot_", "."), module_path(expression))
    return re.sub(r"[LG]\['(\w+)'\]", r"\1", text)
