"""What a graph or any callable does on some inputs, written down as a Python function."""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from fxgraft._torch import fakes, operators, replay
from fxgraft._torch.operators import OpOverload
from fxgraft.ops import lookup
from fxgraft.ops.kernels import key_of_call
from fxgraft.ops.schema import tensors_in
from fxgraft.testing.repro.sources import NoSource, Sources, literal
from fxgraft.testing.trials.evaluate import call, evaluate
from fxgraft.testing.trials.trial import Subject
from fxgraft.testing.values.randomness import seeded
from fxgraft.testing.values.tensors import copies


def transcribe(name: str, subject: Subject, inputs: Sequence[Any], sources: Sources | None) -> str:
    """Return the source of a function from the tensors among `inputs` to a list of results.

    A new process has no custom op, so it calls a kernel copied into `sources` or, with none, the ops inside.
    """
    inputs, writer = copies(inputs), _Transcriber(sources)
    parameters = [writer.name(tensor, "x") for tensor in tensors_in(inputs)]
    try:
        with seeded(0), fakes.as_lowered(), writer:
            graph = subject.graph if isinstance(subject, fx.GraphModule) else None
            result = subject(*inputs) if graph is None else evaluate(graph, inputs, caller=call)
    except NoSource:
        raise
    except Exception as error:
        writer.lines.append(f"raise RuntimeError({f'{type(error).__name__}: {error}'[:300]!r})")
    else:
        writer.lines.append(f"return {writer.value(fakes.tree_leaves(result))}")
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *writer.lines])


class _Transcriber(replay.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, sources: Sources | None) -> None:
        super().__init__()
        self._sources = sources
        self._names: dict[int, tuple[str, Tensor]] = {}
        self.lines: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            with self:
                return replay.run_opened(op, args, kwargs)
        if not operators.is_custom(op):
            callee = str(op) if op.namespace == "aten" else literal(op)
            return self._write(callee.removesuffix(".default"), op, args, kwargs)
        if self._sources is not None:
            kernel, args, kwargs = _kernel_of(op, args, kwargs)
            return self._write(self._sources.expression(kernel, "kernel"), op, args, kwargs)
        self.lines.append(f"# Inside {op.name()}:")
        with self:
            return replay.run_kernel(op, key_of_call([*args, *kwargs.values()]), args, kwargs)

    def name(self, value: Any, stem: str) -> str:
        """Give each new tensor in `value` a name, and return the names as the target of an assignment."""
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(self.name(item, stem) for item in value)}]"
        if not isinstance(value, Tensor):
            return "_"
        return self._names.setdefault(id(value), (f"{stem}{len(self._names)}", value))[0]

    def value(self, value: Any) -> str:
        """Return source for an argument. A tensor that no op was seen to make is recorded as it is."""
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, Tensor) and id(value) not in self._names:
            self.lines.append(f"{self.name(value, 'recorded')} = {literal(value)}")
        return self._names[id(value)][0] if isinstance(value, Tensor) else literal(value)

    def _write(self, callee: str, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        named = [
            ("**{{{!r}: {}}}" if keyword.iskeyword(key) else "{}={}").format(key, self.value(value))
            for key, value in kwargs.items()
        ]
        self.lines.append(f"{callee}({', '.join([*map(self.value, args), *named])})")
        result = op(*args, **kwargs)
        if tensors_in(result):
            self.lines[-1] = f"{self.name(result, 't')} = {self.lines[-1]}"
        return result


def _kernel_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """Return the function that this call runs, and its arguments with the defaults filled in."""
    if (ours := lookup(op)) is not None:
        args, kwargs = ours.schema.call(lambda *args, **kwargs: (args, kwargs), ours.schema.values(args, kwargs))
        return next((kernel.function for kernel in ours.applicable(*args, **kwargs)), ours.reference), args, kwargs
    device = next((tensor.device.type for tensor in tensors_in([*args, *kwargs.values()])), "cpu")
    if (kernel := replay.custom_op_kernel(op, device)) is None:
        raise NoSource(op.name())
    return kernel, args, kwargs
