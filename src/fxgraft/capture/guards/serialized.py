"""Dynamo's guards as data that another process can check, and then turn into a fast test of each call.

Torch's own way to store guards drops those on globals, identity and closures. None is dropped here: an object that is
guarded by identity is stored as a description, and the one found in its place is held from then on.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo.guards import match_on_id_for_tensor
from torch._guards import Source

from fxgraft.capture import sources
from fxgraft.capture.guards import expressions
from fxgraft.capture.guards.expressions import GuardExpr

Describe = Callable[[Any], str]
"""Gives the same text for objects that behave the same, in any process."""

Check = Callable[[Mapping[str, Any]], bool]


class Mismatch(Exception):
    """A stored fact does not hold. One `about_call` may hold for a later call."""

    def __init__(self, message: str, about_call: bool) -> None:
        super().__init__(message)
        self.about_call = about_call


@dataclass(frozen=True)
class SerializedGuard:
    step: int
    look: GuardExpr
    description: str
    layout: tuple[list[int | None], list[int | None]] | None = None
    """A tensor's sizes and strides, with None for the dynamic ones."""


@dataclass(frozen=True)
class SerializedGuards:
    steps: list[tuple[int | None, str]]
    """How each value is reached: the number of its base, and an expression on that."""
    facts: list[SerializedGuard]
    """Those about the call's arguments come first."""
    about_call: int
    tests: list[str]
    """Expressions on sizes, and on which values are one object."""
    code: types.CodeType
    """Defines `check`, which reads `c<n>` for what fact `n` must be, and `tensors`."""

    @staticmethod
    def of(
        output: Any,
        values: sources.Evaluator,
        more: Iterable[tuple[Source, GuardExpr]],
        describe: Describe,
        ignored: Sequence[str],
    ) -> SerializedGuards:
        """From a capture whose guards have been built. Raises `UnknownGuard` for one that cannot be stored."""
        numbers: dict[tuple[int | None, str], int] = {}
        known: dict[Source, int] = {}

        def number(source: Source) -> int:
            if source not in known:
                base, template = sources.step(source)
                at = None if base is None else number(base)
                known[source] = (
                    at if at is not None and template == "{0}" else numbers.setdefault((at, template), len(numbers))
                )
            return known[source]

        found = [each for each in (*_looks(output, values), *more) if sources.root(each[0]).name not in ignored]
        found.sort(key=lambda each: not sources.is_argument(each[0]))
        wanted = {(number(source), look): source for source, look in found}
        describer, facts = _Describer(describe), []
        for (at, look), source in wanted.items():
            layout = _layout(output, source) if look == expressions.TENSOR else None
            seen = values.apply(look.expression, values.value(source))
            facts.append(SerializedGuard(at, look, describer(look, seen, layout), layout))
        tests = [
            each
            for guard in output.guards
            if guard.create_fn_name() == expressions.SIZES
            for each in guard.code_list or ()
        ]
        for guard in output.guards:
            if other := expressions.same_object(guard):
                tests.append(f"v{number(guard.originating_source)} is v{number(other)}")
        steps, tests = list(numbers), list(dict.fromkeys(tests))
        about_call = sum(map(sources.is_argument, wanted.values()))
        return SerializedGuards(steps, facts, about_call, tests, _check_code(steps, facts, tests))

    def bind(self, frame_locals: Mapping[str, Any], frame_globals: Mapping[str, Any], describe: Describe) -> Check:
        """The test of later calls, if all facts hold for this one. Otherwise it raises `Mismatch`."""
        evaluator, describer = sources.Evaluator(frame_locals, frame_globals), _Describer(describe)
        values: dict[int, Any] = {}

        def value(at: int) -> Any:
            if at not in values:
                base, template = self.steps[at]
                values[at] = evaluator.apply(template, None if base is None else value(base))
            return values[at]

        seen = []
        for index, fact in enumerate(self.facts):
            try:
                seen.append(evaluator.apply(fact.look.expression, value(fact.step)))
                holds = describer(fact.look, seen[-1], fact.layout) == fact.description
            except Exception:
                holds = False
            if not holds:
                raise Mismatch(f"{self._subject(fact)} has changed", index < self.about_call)
        check = self._check(seen, frame_globals)
        if not check(frame_locals):
            raise Mismatch("a size or a number is out of range, or other inputs are one object", about_call=True)
        return check

    def _subject(self, fact: SerializedGuard) -> str:
        name = sources.describe(self._name(fact.step))
        if fact.look.expression == "type({0})":
            return f"the class of {name}, or its code,"
        if fact.look.comparison == "once":
            return f"the set of attributes of {name}"
        return name if fact.look.comparison == "==" else fact.look.expression.format(name)

    def _name(self, at: int) -> str:
        base, template = self.steps[at]
        return template.format(None if base is None else self._name(base))

    def _check(self, seen: Sequence[Any], frame_globals: Mapping[str, Any]) -> Check:
        scope = {**sources.helpers(), "G": frame_globals}
        examples = []
        sizes: list[Any] = []
        strides: list[Any] = []
        for index, (fact, value) in enumerate(zip(self.facts, seen, strict=True)):
            if fact.layout is not None:
                examples.append(value)
                sizes.append(fact.layout[0])
                strides.append(fact.layout[1])
            elif fact.look.comparison == "function":
                scope[f"c{index}"] = value.__code__
            else:
                by_value = fact.look.comparison == "==" and type(value) in (list, set, dict)
                scope[f"c{index}"] = copy.copy(value) if by_value else value
        scope["tensors"] = TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        exec(self.code, scope)
        return scope["check"]


def _check_code(
    steps: Sequence[tuple[int | None, str]], facts: Sequence[SerializedGuard], tests: Sequence[str]
) -> types.CodeType:
    lines: list[str] = []
    made: set[int] = set()

    def variable(at: int) -> str:
        if at not in made:
            base, template = steps[at]
            lines.append(f"v{at} = {template.format(None if base is None else variable(base))}")
            made.add(at)
        return f"v{at}"

    tensors = []
    for index, fact in enumerate(facts):
        expression, comparison = fact.look.expression.format(variable(fact.step)), fact.look.comparison
        if comparison == "tensor":
            tensors.append(expression)
        elif comparison != "once":
            differs = {"==": " !=", "is": " is not", "function": ".__code__ is not"}[comparison]
            lines.append(f"if {expression}{differs} c{index}: return False")
    for at in range(len(steps)):
        variable(at)
    lines += [f"if not ({each}): return False" for each in [f"tensors({', '.join(tensors)})", *tests]]
    body = "\n  ".join(lines)
    source = f"def check(L):\n try:\n  {body}\n except Exception: return False\n return True"
    return compile(source, "<guards>", "exec")


class _Describer:
    """Adds which of the objects that are guarded by identity are the same one."""

    def __init__(self, describe: Describe) -> None:
        self._describe = describe
        self._seen: dict[int, tuple[str, Any]] = {}

    def __call__(self, look: GuardExpr, value: Any, layout: Any) -> str:
        if look.comparison == "tensor":
            actual = (value.shape, value.stride())
            fits = all(
                wanted in (None, each)
                for pair in zip(layout, actual, strict=True)
                for wanted, each in zip(*pair, strict=True)
            )
            kind, *rest = expressions.tensor_kind(value)
            return f"{kind.__name__} {rest} {fits}"
        if look.comparison in ("==", "once") or value is None or type(value) is bool:
            return self._describe(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = f"{len(self._seen)} {self._describe(value)}", value
        return self._seen[id(value)][0]


def _looks(output: Any, values: sources.Evaluator) -> Iterator[tuple[Source, GuardExpr]]:
    for guard in output.guards:
        kind, source = guard.create_fn_name(), guard.originating_source
        if kind in (*expressions.GLOBAL, expressions.SIZES) or expressions.same_object(guard):
            continue
        if kind == "TENSOR_MATCH" and (
            match_on_id_for_tensor(guard) or type(values.value(source)) not in (torch.Tensor, torch.nn.Parameter)
        ):
            raise expressions.UnknownGuard(f"{sources.describe(guard.name)} is no plain tensor")
        yield from expressions.looks(guard, values)
    yield from ((source, expressions.KEYS) for source in output.guard_on_key_order)


def _layout(output: Any, source: Source) -> tuple[list[int | None], list[int | None]]:
    from torch._dynamo.guards import convert_to_concrete_values

    recorded = output.input_source_to_sizes_strides[source]
    return convert_to_concrete_values(recorded["size"]), convert_to_concrete_values(recorded["stride"])
