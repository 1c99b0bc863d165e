"""A plan: steps that `runner.cpp` runs one after another, with no Python in between.

It is an array of 64-bit words. First come the number of slots for tensors and the size of the stack; then the slot and
the position of each argument that is a tensor; then the word, the position and the kind of each that is a number; then
the steps; and last the slots of the results. Each list begins with its length.
"""

from __future__ import annotations

import array
import ctypes
import enum
import functools
import importlib.util
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from fxgraft._torch import native
from fxgraft.cache.machine import machine
from fxgraft.kernels.native import source_of

Step = enum.IntEnum("Step", "END EMPTY SCRATCH VIEW KERNEL OP CHECK FREE", start=0)
Pass = enum.IntEnum("Pass", "NUMBER READ WRITTEN TENSOR OPTIONAL_TENSOR", start=0)


@dataclass(frozen=True)
class Given:
    """A number that comes with each call, as the value of a Python expression."""

    expression: str
    is_float: bool = False


@dataclass(frozen=True, eq=False)
class Slot:
    """Holds a tensor while a plan runs. One that comes with each call has the `name` of a Python variable."""

    name: str | None = None


Word = int | float | str | Given | Slot
Argument = tuple[Pass, Slot | int, Word]
"""How it is passed, its slot, and its value or its offset."""


@dataclass(frozen=True)
class Kernel:
    """A kernel of Inductor's, with the C++ types of its arguments."""

    address: int
    argtypes: Sequence[str]

    def passes(self) -> list[Pass]:
        return [
            Pass.NUMBER if not kind.endswith("*") else Pass.READ if kind.startswith("const ") else Pass.WRITTEN
            for kind in self.argtypes
        ]


class Plan:
    def __init__(self) -> None:
        self._steps: list[list[Word]] = []
        self._stack = 0
        self.has_calls = False

    def add(self, *words: Word) -> None:
        self._steps.append(list(words))

    def call(self, head: Sequence[Word], arguments: Sequence[Argument], results: Sequence[Slot] | None = None) -> None:
        tail: list[Word] = [] if results is None else [len(results), *results]
        self.add(*head, len(arguments), *itertools.chain(*arguments), *tail)
        self._stack, self.has_calls = max(self._stack, len(arguments), len(tail)), True

    def encode(self, results: Sequence[Slot]) -> tuple[bytes, list[str]]:
        """Return the words, and an expression for each argument. A tensor is freed after the last step that uses it."""
        last = {word: at for at, step in enumerate(self._steps) for word in step if isinstance(word, Slot)}
        steps = list(map(list, self._steps))
        as_tensors = {*results, *(word for step in steps if step[0] not in (Step.EMPTY, Step.KERNEL) for word in step)}
        for step in [step for step in steps if step[0] is Step.EMPTY and step[1] not in as_tensors]:
            step[0] = Step.SCRATCH
        for slot in [slot for slot in last if slot.name is None and slot not in results]:
            steps[last[slot]] += [Step.FREE, slot]
        body: list[Word] = [*itertools.chain(*steps), Step.END, len(results), *results]
        slots = _numbered(word for word in body if isinstance(word, Slot))
        holes = [(at, word) for at, word in enumerate(body) if isinstance(word, Given)]
        tensors = [(at, slot.name) for slot, at in slots.items() if slot.name is not None]
        given = _numbered([*(name for _, name in tensors), *(word.expression for _, word in holes)])
        head = [len(slots), self._stack, len(tensors), *itertools.chain(*((at, given[name]) for at, name in tensors))]
        start = len(head) + 1 + 3 * len(holes)
        head += [len(holes), *itertools.chain(*((start + at, given[n.expression], n.is_float) for at, n in holes))]
        words = [slots[word] if isinstance(word, Slot) else _bits(word) for word in body]
        return array.array("q", head + words).tobytes(), list(given)


def _numbered(values: Iterable[Any]) -> dict[Any, int]:
    return {value: at for at, value in enumerate(dict.fromkeys(values))}


def _bits(word: int | float | str | Given) -> int:
    if isinstance(word, str):
        return ctypes.addressof(_c_string(word))
    if isinstance(word, float):
        return struct.unpack("q", struct.pack("d", word))[0]
    return 0 if isinstance(word, Given) else word


@functools.cache
def _c_string(text: str) -> Any:
    return ctypes.create_string_buffer(text.encode())


def as_function(kernel: Kernel, runner: Any) -> Callable[..., Any]:
    """Return what calls a kernel from Python."""
    plan, arguments = Plan(), []
    for at, (how, kind) in enumerate(zip(kernel.passes(), kernel.argtypes, strict=True)):
        name = f"a{at}"
        arguments.append((how, 0, Given(name, "float" in kind)) if how == Pass.NUMBER else (how, Slot(name), 0))
    plan.call([Step.KERNEL, kernel.address], arguments)
    words, names = plan.encode([])
    order = [int(name[1:]) for name in names]
    return lambda *args: runner.run(words, *map(args.__getitem__, order))


def build_runner() -> Callable[[], bytes]:
    """Start to build the runner, and return what waits for it."""
    source = source_of("native/abi") + (files(__package__) / "runner.cpp").read_text(encoding="utf-8")
    return native.build(source, machine(), ("-O1",))


@functools.cache
def load_runner(binary: bytes) -> Any:
    def opened(path: str) -> Any:
        spec: Any = importlib.util.spec_from_file_location("runner", path)
        return importlib.util.module_from_spec(spec)

    return native.load(binary, opened)
