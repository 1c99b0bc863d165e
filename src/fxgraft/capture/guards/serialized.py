"""Dynamo's guards as data that another process can check, and then turn into a fast test of each call.

Torch's own way to store guards drops those on globals, identity and closures. None is dropped here: an object that is
guarded by identity is stored as a description, and the one found in its place is held from then on.
"""

from __future__ import annotations

import copy
import hashlib
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo.guards import match_on_id_for_tensor
from torch._guards import Source

from fxgraft._torch import fakes
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.cache.library_digest import library_key
from fxgraft.capture import sources
from fxgraft.capture.guards import expressions
from fxgraft.capture.guards.expressions import GuardExpr, SourcedExpr
from fxgraft.capture.guards.settled import Settler, SettlingCheck, Step, failing_test

Describe = Callable[[Any], str]
"""Gives the same text for objects that behave the same, in any process."""

GuardCheck = Callable[[Mapping[str, Any]], bool]

_Shape = tuple[list[int | None], list[int | None]]
"""A tensor's sizes and strides, with None for the dynamic ones."""
_OURS = ("L['at_trace_time']", "L['begin']")
"""The frame function's own variables."""


class Mismatch(Exception):
    """A stored guard does not hold. One `about_call` may hold for a later call."""

    def __init__(self, message: str, about_call: bool = False) -> None:
        super().__init__(message)
        self.about_call = about_call


@dataclass(frozen=True)
class SerializedGuard:
    step: int
    expr: GuardExpr
    description: bytes
    """A digest, as the value may be a secret."""
    shape: _Shape | None = None


@dataclass(frozen=True)
class SerializedGuards:
    steps: list[Step]
    """How each value is reached, in the order of first use."""
    guards: list[SerializedGuard]
    """Those about the call's arguments come first."""
    about_call: int
    tests: list[str]
    """Expressions on sizes, and on which values are one object."""
    code: types.CodeType
    """Defines `check`, which reads `c<n>` for what guard `n` must be, and `tensors`."""
    is_later: bool
    """Whether the frame comes after a graph break, so that all its variables belong to the call."""

    @staticmethod
    def of(
        output: Any,
        values: sources.Evaluator,
        more: Iterable[SourcedExpr],
        more_tests: Iterable[str],
        describe: Describe,
        is_later: bool,
    ) -> SerializedGuards:
        """Serialize a capture's guards once they are built. Raise `Unkeyable` for one that cannot be stored."""
        is_argument = sources.is_local if is_later else sources.is_argument
        numbers: dict[Step, int] = {}
        known: dict[Source, int] = {}

        def number(source: Source) -> int:
            if source not in known:
                base, template = sources.step(source)
                at = None if base is None else number(base)
                is_its_base = at is not None and template == "{0}"
                known[source] = at if is_its_base else numbers.setdefault((at, template), len(numbers))  # type: ignore[assignment]
            return known[source]

        ours = () if is_later else _OURS
        found = [pair for pair in (*_guarded(output, values), *more) if sources.root(pair[0]).name not in ours]
        found.sort(key=lambda pair: not is_argument(pair[0]))
        wanted = {(number(source), expr): source for source, expr in found}
        describer, guards = _Describer(describe), []
        for (at, expr), source in wanted.items():
            shape = _shape(output, source) if expr == expressions.TENSOR else None
            seen = values.apply(expr.expression, values.value(source))
            guards.append(SerializedGuard(at, expr, describer(expr, seen, shape), shape))
        tests: list[str] = []
        for guard in output.guards:
            if guard.create_fn_name() == expressions.SIZES:
                tests += guard.code_list or ()
            elif other := expressions.same_object(guard):
                tests.append(f"v{number(guard.originating_source)} is v{number(other)}")
        steps, tests = list(numbers), list(dict.fromkeys([*tests, *more_tests]))
        about_call = sum(map(is_argument, wanted.values()))
        return SerializedGuards(steps, guards, about_call, tests, _check_code(steps, guards, tests), is_later)

    def bind(self, frame_locals: Mapping[str, Any], frame_globals: Mapping[str, Any], describe: Describe) -> GuardCheck:
        """Return the test of later calls if all guards hold for this one, and else raise `Mismatch`."""
        evaluator, describer = sources.Evaluator(frame_locals, frame_globals), _Describer(describe)
        values: list[Any] = []
        seen = []
        for index, guard in enumerate(self.guards):
            try:
                for base, template in self.steps[len(values) : guard.step + 1]:
                    values.append(evaluator.apply(template, None if base is None else values[base]))
                seen.append(evaluator.apply(guard.expr.expression, values[guard.step]))
                holds = describer(guard.expr, seen[-1], guard.shape) == guard.description
            except Exception:
                holds = False
            if not holds:
                value = values[guard.step] if guard.step < len(values) else None
                raise Mismatch(f"{self._subject(guard, value)} has changed", index < self.about_call)
        check = self._check(seen, frame_globals)
        if not check(frame_locals):
            raise Mismatch("a size or a number is out of range, or other inputs share memory", about_call=True)
        return check

    def _subject(self, guard: SerializedGuard, value: Any) -> str:
        name = sources.describe(self._name(guard.step))
        if guard.expr in (expressions.TYPE, expressions.DISPATCH):
            return f"the class of {name} (now {type(value).__module__}.{type(value).__qualname__}), or its code,"
        if guard.expr.comparison == "once":
            return f"the set of attributes of {name}"
        return name if guard.expr.comparison == "==" else guard.expr.expression.format(name)

    def _name(self, at: int) -> str:
        base, template = self.steps[at]
        return template.format(None if base is None else self._name(base))

    def _check(self, seen: Sequence[Any], frame_globals: Mapping[str, Any]) -> GuardCheck:
        scope = {**sources.helpers(), "G": frame_globals}
        tensors = []
        for index, (guard, value) in enumerate(zip(self.guards, seen, strict=True)):
            if guard.shape is not None:
                tensors.append(value)
            elif guard.expr.comparison == "function":
                scope[f"c{index}"] = value.__code__
            elif guard.expr == expressions.METADATA:
                scope[f"c{index}"] = copy.deepcopy(value)
            else:
                by_value = guard.expr.comparison == "==" and type(value) in (list, set, dict)
                scope[f"c{index}"] = copy.copy(value) if by_value else value
        shapes: list[Any] = [guard.shape for guard in self.guards if guard.shape is not None]
        sizes, strides = [shape[0] for shape in shapes], [shape[1] for shape in shapes]
        scope["tensors"] = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        exec(self.code, scope)
        if self.is_later:
            return scope["check"]
        guards = [(guard.step, guard.expr) for guard in self.guards]
        return SettlingCheck(scope["check"], lambda given: Settler(self.steps, scope, given).check(guards, self.tests))


def _check_code(steps: Sequence[Step], guards: Sequence[SerializedGuard], tests: Sequence[str]) -> types.CodeType:
    """Write the test of a call. A value is read only once the guards before its first use have passed."""
    reads = [f"v{at} = {template.format(f'v{base}')}" for at, (base, template) in enumerate(steps)]
    lines, tensors, done = [], [], 0
    for index, guard in enumerate(guards):
        lines += reads[done : guard.step + 1]
        done = max(done, guard.step + 1)
        if guard.expr.comparison == "tensor":
            tensors.append(f"v{guard.step}")
        elif guard.expr.comparison != "once":
            lines.append(f"if {failing_test(guard.expr, f'v{guard.step}', index)}: return False")
    lines += reads[done:] + [f"if not ({test}): return False" for test in [f"tensors({', '.join(tensors)})", *tests]]
    body = "\n  ".join(lines)
    source = f"def check(L):\n try:\n  {body}\n except Exception: return False\n return True"
    return compile(source, "<guards>", "exec")


class _Describer:
    """Describes guarded values, and tells which of those that are guarded by identity are one object."""

    def __init__(self, describe: Describe) -> None:
        self._describe = describe
        self._seen: dict[int, tuple[str, Any]] = {}
        self._digests: dict[str, bytes] = {}

    def __call__(self, expr: GuardExpr, value: Any, shape: Any) -> bytes:
        if (text := self._text(expr, value, shape)) not in self._digests:
            self._digests[text] = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
        return self._digests[text]

    def _text(self, expr: GuardExpr, value: Any, shape: Any) -> str:
        if expr == expressions.METADATA:
            return library_key(value)
        if expr.comparison == "tensor":
            pairs = zip([*shape[0], *shape[1]], [*value.shape, *value.stride()], strict=True)
            fits = all(wanted in (None, actual) for wanted, actual in pairs)
            kind, *rest = expressions.tensor_kind(value)
            return f"{kind.__name__} {rest} {fits}"
        if expr.comparison in ("==", "once") or value is None or type(value) is bool:
            return self._describe(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = f"{len(self._seen)} {self._describe(value)}", value
        return self._seen[id(value)][0]


def _guarded(output: Any, values: sources.Evaluator) -> Iterator[SourcedExpr]:
    subclasses: set[type] = set()
    for guard in output.guards:
        kind, source = guard.create_fn_name(), guard.originating_source
        if kind == "AUTOGRAD_SAVED_TENSORS_HOOKS" and not all(code.endswith("None") for code in guard.code_list or ()):
            raise Unkeyable("hooks for saved tensors are built into the graph")
        if kind in (*expressions.GLOBAL, expressions.SIZES) or expressions.same_object(guard):
            continue
        if kind == "TENSOR_MATCH":
            is_plain = type(tensor := values.value(source)) in (torch.Tensor, torch.nn.Parameter)
            if match_on_id_for_tensor(guard) or not (is_plain or fakes.has_inner_tensors(tensor)):
                raise Unkeyable(f"{sources.describe(guard.name)} is no plain tensor, nor one that wraps others")
            if not is_plain and type(tensor) not in subclasses:
                subclasses.add(type(tensor))
                yield source, expressions.DISPATCH
        yield from expressions.exprs_of(guard, values)
    yield from ((source, expressions.KEYS) for source in output.guard_on_key_order)


def _shape(output: Any, source: Source) -> _Shape:
    from torch._dynamo.guards import convert_to_concrete_values

    recorded = output.input_source_to_sizes_strides[source]
    return convert_to_concrete_values(recorded["size"]), convert_to_concrete_values(recorded["stride"])
