"""What a graph or any callable does on some inputs, written down as a Python function."""

from __future__ import annotations

import enum
import keyword
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fxgraft._torch import fakes, operators, replay
from fxgraft._torch.operators import OpOverload, overload_name, packet_name, schema_of
from fxgraft.ops import lookup
from fxgraft.ops.kernels import key_of_call
from fxgraft.testing.repro.literals import NoSource, comment, literal
from fxgraft.testing.repro.sources import Sources
from fxgraft.testing.values.randomness import seeded
from fxgraft.testing.values.tensors import copies


class Kernels(enum.Enum):
    """How a custom op, which a new process does not have, gets into a script. From the best way to the surest."""

    SOURCE = enum.auto()
    OPS_INSIDE = enum.auto()
    RESULTS = enum.auto()


def transcribe(
    name: str, function: Callable[..., Any], inputs: Sequence[Any], sources: Sources, kernels: Kernels
) -> str:
    """The function takes the tensors among `inputs`, and returns a list."""
    inputs = copies(inputs)
    writer = _Writer(sources, kernels)
    parameters = [writer.name(each, "x") for each in inputs if isinstance(each, Tensor)]
    try:
        with seeded(0), fakes.as_lowered(), replay.Listening(writer.call):
            result = function(*inputs)
    except NoSource:
        raise
    except Exception as error:
        writer.lines.append(f"raise RuntimeError({f'{type(error).__name__}: {error}'[:300]!r})")
    else:
        writer.lines.append(f"return {writer.value(fakes.tree_leaves(result))}")
    body = "\n".join(writer.lines).replace("\n", "\n    ")
    return f"def {name}({', '.join(parameters)}):\n    {body}"


class _Writer:
    def __init__(self, sources: Sources, kernels: Kernels) -> None:
        self._sources, self._kernels = sources, kernels
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._counts: Counter[str] = Counter()
        self.lines: list[str] = []

    def name(self, tensor: Tensor, stem: str) -> str:
        self._names[id(tensor)] = f"{stem}{self._counts[stem]}", tensor
        self._counts[stem] += 1
        return self._names[id(tensor)][0]

    def value(self, value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, Tensor) and id(value) not in self._names:
            source = literal(value)
            self.lines.append(f"{self.name(value, 'recorded')} = {source}")
        return self._names[id(value)][0] if isinstance(value, Tensor) else literal(value)

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not operators.is_custom(op):
            return self._write(_spelling(op), op, args, kwargs)
        if self._kernels is Kernels.SOURCE:
            kernel, args, kwargs = _kernel_of(op, args, kwargs)
            return self._write(self._sources.expression(kernel, "kernel"), op, args, kwargs)
        if self._kernels is Kernels.OPS_INSIDE:
            self.lines.append(comment(f"Inside {op.name()}:"))
            with replay.Listening(self.call):
                return replay.run_kernel(op, key_of_call([*args, *kwargs.values()]), args, kwargs)
        return self._record(op, args, kwargs)

    def _write(self, callee: str, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        plain = [f"{key}={self.value(each)}" for key, each in kwargs.items() if not keyword.iskeyword(key)]
        odd = [f"**{{{key!r}: {self.value(each)}}}" for key, each in kwargs.items() if keyword.iskeyword(key)]
        self.lines.append(f"{callee}({', '.join([*map(self.value, args), *plain, *odd])})")
        result = op(*args, **kwargs)
        if any(isinstance(each, Tensor) for each in fakes.tree_leaves(result)):
            self.lines[-1] = f"{self._targets(result)} = {self.lines[-1]}"
        return result

    def _targets(self, result: Any) -> str:
        if isinstance(result, (list, tuple)):
            return f"[{', '.join(map(self._targets, result))}]"
        return self.name(result, "t") if isinstance(result, Tensor) else "_"

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.lines.append(comment(f"{op.name()} is not Python, so this is what it gave:"))
        given = [each for each in fakes.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        earlier = [(self.value(each), literal(each)) for each in given]
        result = op(*args, **kwargs)
        for (name, source), each in zip(earlier, given, strict=True):
            if literal(each) != source:
                self.lines.append(f"{name}.copy_({literal(each)})")
        self.value(fakes.tree_leaves(result))
        return result


def _spelling(op: OpOverload) -> str:
    name = packet_name(op).replace("::", ".") + ("" if overload_name(op) == "default" else f".{overload_name(op)}")
    return name if op.namespace == "aten" else f"torch.ops.{name}"


def _kernel_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    """The function that this call runs, and its arguments with the defaults filled in."""
    ours = lookup(op)
    if ours is None:
        tensors = [each for each in fakes.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        kernel = replay.custom_op_kernel(op, tensors[0].device.type if tensors else "cpu")
        if kernel is None:
            raise NoSource(op.name())
        return kernel, list(args), dict(kwargs)
    pairs = list(zip(schema_of(op).arguments, ours.schema.values(tuple(args), dict(kwargs)), strict=True))
    args = [value for each, value in pairs if not each.kwarg_only]
    kwargs = {each.name: value for each, value in pairs if each.kwarg_only}
    return next((each.function for each in ours.applicable(*args, **kwargs)), ours.reference), args, kwargs
