"""Taking the Python out of the function that Inductor writes to call a piece's kernels.

With one token, that function is a quarter of a model's time, as each matmul pushes it out of the CPU's cache. So each
run of statements that only allocate, take views, and call kernels or C++ ops becomes one plan. Any other statement
stays as it is. Inductor's C++ wrapper would do the same at the cost of seconds of compiling.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft._torch import operators
from fxgraft.compilers.inductor.plans import Argument, Given, Kernel, Pass, Plan, Slot, Step, Word
from fxgraft.kernels import native

_CALL = re.compile(r"(?ms)^    def call\(self, args\):.*?(?=^\S)")
_OP = re.compile(r"torch\.ops\.(\w+\.\w+\.\w+)")
_OWN_OP = re.compile(rf"torch\.ops\.({'|'.join(native.NAMESPACES)})\.")
"""Our kernels' results always have their fakes' strides."""


class _StaysInPython(Exception):
    pass


@dataclass(frozen=True)
class _View:
    """A tensor that is made only if an op or Python needs it. Without a `layout` it is the slot's own."""

    slot: Slot
    layout: Sequence[Word] | None = None
    offset: int | Given = 0


def lean_call(
    scope: dict[str, Any], source: str, kernels: Mapping[str, Kernel], runner: Any, trusts_inputs: bool
) -> Callable[..., Any]:
    """Return the module's `call` with plans in it, and without the asserts that cannot fail."""
    if (found := _CALL.search(source)) is None or "self." in found[0]:
        return scope["call"]
    function: Any = ast.parse(found[0].lstrip()).body[0]
    writer = _Writer(kernels, runner)
    lines = writer.lines(list(_needed(function.body, trusts_inputs)))
    scope = {**scope, **writer.plans, "run_plan": runner.run}  # Inductor gives equal pieces one module.
    text = "\n".join(lines).replace("\n", "\n ")
    exec(compile(f"def lean_call(args):\n {text}", "<piece>", "exec"), scope)
    return scope["lean_call"]


def _needed(body: Sequence[ast.stmt], trusts_inputs: bool) -> Iterator[ast.stmt]:
    read = {name for statement in body for name in _reads(statement)}
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Name()) if name not in read and re.fullmatch(r"s\d+", name):
                pass
            case ast.Delete([ast.Name(name)]) if name.startswith("arg"):  # The caller holds it anyway.
                pass
            case ast.Expr(ast.Call(ast.Name("assert_alignment"))):  # Only Triton's kernels rely on it.
                pass
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(name), _, _, *rest])) if (
                trusts_inputs and re.fullmatch(r"arg\d+_\d+", name)
            ) or any(_OWN_OP.search(ast.unparse(about)) for about in rest):
                pass
            case _:
                yield statement


def _reads(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


class _Writer:
    """Writes the statements of a function anew. `_values` holds the variables that the open plan has set."""

    def __init__(self, kernels: Mapping[str, Kernel], runner: Any) -> None:
        self._kernels, self._runner = kernels, runner
        self.plans: dict[str, bytes] = {}
        self._lines: list[str] = []
        self._unset: set[str] = set()
        """The variables that lived and died in a plan, and that Python has never seen."""
        self._begin()

    def _begin(self) -> None:
        self._plan = Plan()
        self._statements: list[ast.stmt] = []
        self._values: dict[str, _View | list[_View]] = {}
        self._inputs: dict[str, Slot] = {}

    def lines(self, body: Sequence[ast.stmt]) -> list[str]:
        last_read = {name: at for at, statement in enumerate(body) for name in _reads(statement)}
        for at, statement in enumerate(body):
            try:
                self._take(statement)
                self._statements.append(statement)
            except _StaysInPython:
                if not self._may_come_first(statement):
                    self._end([name for name in self._values if last_read.get(name, -1) >= at])
                self._keep(statement)
        return self._lines

    def _may_come_first(self, statement: ast.stmt) -> bool:
        """Return whether a statement is arithmetic on sizes, or a check of an input, apart from the open plan."""
        match statement:
            case ast.Assign([ast.Name(name)], value) if re.fullmatch(r"s\d+", name):
                is_pure = not any(isinstance(node, ast.Call) for node in ast.walk(value))
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"))):
                is_pure = True
            case _:
                is_pure = False
        return is_pure and _reads(statement).isdisjoint(self._values)

    def _keep(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Delete):
            self._lines += [f"del {name}" for name in map(ast.unparse, statement.targets) if name not in self._unset]
        else:
            self._lines.append(ast.unparse(statement))

    def _end(self, live: Sequence[str]) -> None:
        """Write the open plan's call, which sets the `live` variables."""
        if not self._plan.has_calls:
            for statement in self._statements:
                self._keep(statement)
            return self._begin()
        targets: list[str] = []
        results: list[Slot] = []
        for name in live:
            value = self._values[name]
            items = value if isinstance(value, list) else [value]
            targets += [f"{name}_{at}" for at in range(len(items))] if isinstance(value, list) else [name]
            results += map(self._made, items)
        self.plans[plan := f"plan_{len(self.plans)}"], given = self._plan.encode(results)
        self._lines.append(f"[{', '.join(targets)}] = run_plan({', '.join([plan, *given])})")
        for name in live:
            if isinstance(value := self._values[name], list):
                parts = ", ".join(f"{name}_{at}" for at in range(len(value)))
                self._lines += [f"{name} = [{parts}]", f"del {parts}"]
        self._unset |= self._values.keys() - set(live)
        self._begin()

    def _take(self, statement: ast.stmt) -> None:
        """Add a statement to the open plan."""
        match statement:
            case ast.Assign([ast.Name(name)], value) if re.fullmatch(r"buf\d+", name):
                self._values[name] = self._value(value)
            case ast.Delete([ast.Name(name)]) if name in self._values:
                del self._values[name]
            case ast.Expr(ast.Call(ast.Name(name), args, [])) if name in self._kernels:
                self._kernel(self._kernels[name], args)
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(name) as tensor, sizes, strides, *about])):
                if name not in self._values:
                    raise _StaysInPython
                text = f"{ast.unparse(about[0]) if about else 'An op'} gave other sizes or strides than its fake does"
                layout = self._layout(sizes, strides)
                self._plan.add(Step.CHECK, self._made(self._tensor(tensor)), text, *layout)
            case ast.Expr(ast.Call() as call):
                self._op(call)
            case _:
                raise _StaysInPython

    def _value(self, value: ast.expr) -> _View | list[_View]:
        match value:
            case ast.Name(name) if name in self._values:
                return self._values[name]
            case ast.Subscript(ast.Name(name), ast.Constant(int(at))) if isinstance(self._values.get(name), list):
                return self._values[name][at]  # type: ignore[index]
            case ast.Call(ast.Name("empty_strided_cpu"), [sizes, strides, ast.Attribute(_, dtype)], []):
                if not hasattr(self._runner, dtype):
                    raise _StaysInPython
                self._plan.add(Step.EMPTY, slot := Slot(), getattr(self._runner, dtype), *self._layout(sizes, strides))
                return _View(slot)
            case ast.Call(ast.Attribute()):
                results = self._op(value)
                return results[0] if len(results) == 1 else results
            case ast.Name(name) if not name.startswith("arg"):  # Python's own, which may be a tuple or None.
                raise _StaysInPython
        return self._tensor(value)

    def _tensor(self, value: ast.expr) -> _View:
        match value:
            case ast.Name(name) if isinstance(known := self._values.get(name), _View):
                return known
            case ast.Name(name) if name not in self._values:
                return _View(self._inputs.setdefault(name, Slot(name)))
            case ast.Call(ast.Name("reinterpret_tensor"), [base, sizes, strides, offset], []):
                view, more = self._tensor(base), self._number(offset)
                return _View(view.slot, self._layout(sizes, strides), _sum(view.offset, more))
        raise _StaysInPython

    def _made(self, view: _View) -> Slot:
        if view.layout is None:
            return view.slot
        self._plan.add(Step.VIEW, slot := Slot(), view.slot, view.offset, *view.layout)
        return slot

    def _layout(self, sizes: ast.expr, strides: ast.expr) -> list[Word]:
        if not (isinstance(sizes, ast.Tuple) and isinstance(strides, ast.Tuple)):
            raise _StaysInPython
        return [len(sizes.elts), *map(self._number, [*sizes.elts, *strides.elts])]

    def _number(self, value: ast.expr, is_float: bool = False) -> Any:
        if isinstance(value, ast.Constant) and isinstance(value.value, (int, float) if is_float else int):
            return float(value.value) if is_float else int(value.value)
        if isinstance(value, ast.Constant) or not _reads(value).isdisjoint(self._values):
            raise _StaysInPython
        return Given(ast.unparse(value), is_float)

    def _kernel(self, kernel: Kernel, args: Sequence[ast.expr]) -> None:
        arguments: list[Argument] = []
        for how, kind, arg in zip(kernel.passes(), kernel.argtypes, args, strict=True):
            view = None if how == Pass.NUMBER else self._tensor(arg)
            arguments.append((how, view.slot, view.offset) if view else (how, 0, self._number(arg, "float" in kind)))
        self._plan.call([Step.KERNEL, kernel.address], arguments)

    def _op(self, call: ast.Call) -> list[_View]:
        """Add the call of an op that runs no Python, and takes and gives only tensors and numbers."""
        if (named := _OP.fullmatch(ast.unparse(call.func))) is None:
            raise _StaysInPython
        op = operator.attrgetter(named[1])(torch.ops)
        schema = operators.schema_of(op)
        given = dict(zip([argument.name for argument in schema.arguments], call.args, strict=False))
        given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        gives_tensors = all(str(result.type) == "Tensor" for result in schema.returns)
        if not (operators.is_custom(op) and gives_tensors) or operators.has_python_kernel(op):
            raise _StaysInPython
        found = [
            self._argument(str(argument.real_type), given.get(argument.name) or ast.Constant(argument.default_value))
            for argument in schema.arguments
        ]
        arguments = [(how, self._made(value), 0) if how else (how, 0, value) for how, value in found]
        results = [Slot() for _ in schema.returns]
        self._plan.call([Step.OP, schema.name, schema.overload_name], arguments, results)
        return list(map(_View, results))

    def _argument(self, kind: str, value: ast.expr) -> tuple[Pass, Any]:
        if kind.startswith("Optional") and isinstance(value, ast.Constant) and value.value is None:
            return Pass.NUMBER, 0
        if kind in ("Tensor", "Optional[Tensor]"):
            return Pass.TENSOR if kind == "Tensor" else Pass.OPTIONAL_TENSOR, self._tensor(value)
        if kind not in ("int", "SymInt", "float", "bool"):
            raise _StaysInPython
        return Pass.NUMBER, self._number(value, kind == "float")


def _sum(first: int | Given, second: int | Given) -> int | Given:
    if isinstance(first, int) and isinstance(second, int):
        return first + second
    terms = [f"({term.expression})" if isinstance(term, Given) else str(term) for term in (first, second) if term]
    return Given(" + ".join(terms))
