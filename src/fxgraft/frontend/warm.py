"""Storing a whole capture with its compiled code, so that a later process skips both."""

from __future__ import annotations

import functools
import hashlib
import logging
import pickle
import time
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from fxgraft import ops
from fxgraft._torch import operators
from fxgraft.backend import Backend
from fxgraft.cache import libraries, source_files
from fxgraft.cache.fingerprint import Unkeyable, key_of
from fxgraft.cache.machine import gpus, machine, own_version, place
from fxgraft.cache.store import Cache
from fxgraft.capture import global_state
from fxgraft.capture.frame import Call, Capture, Frame
from fxgraft.capture.guards.closure_digest import ClosureDigest
from fxgraft.capture.guards.descriptions import Descriptions
from fxgraft.capture.guards.serialized import Mismatch
from fxgraft.runtime import pickling
from fxgraft.runtime.program import Program

log = logging.getLogger(__name__)

_SLOTS = 16
"""The most captures that are kept for one model: other sizes, modes, backends or machines."""


@dataclass
class Draft:
    """What is gathered to store one capture: the state as it began, its graph's ops, and the program."""

    modes: Mapping[str, Any]
    conditions: Mapping[str, str]
    ops: set[str] = field(default_factory=set)
    program: Program | None = None


class Overlapping(Exception):
    """A stored capture has not run, as a written input shares storage with another."""


@dataclass(frozen=True)
class Loaded:
    """A stored capture that runs the calls which it `serves`."""

    serves: Callable[[Mapping[str, Any]], bool]
    call: Call
    digest: str | None
    """That of the `Listing` of the graph after the last pass, if its sizes are fixed."""
    functions: Collection[types.FunctionType]
    classes: Collection[type]
    """The functions that were traced and the classes that were met, as this process has them."""


@dataclass(frozen=True)
class _Stored:
    made: float
    modes: Mapping[str, Any]
    conditions: Mapping[str, str]
    ops: Mapping[str, str]
    """The fingerprint of each op that is not torch's own."""
    called: dict[str, bool]
    frame: bytes
    held: tuple[Mapping[str, bool], str]
    graph_key: str
    files: source_files.SourceFiles
    traced: frozenset[str]


class WarmStarts:
    """The stored captures of one model. `function` is its frame function in this process."""

    def __init__(self, cache: Cache, model: Any, function: Any, backend: Backend, dynamic: bool | None) -> None:
        self._cache, self._model, self._function = cache, model, function
        self._backend, self._dynamic = backend, dynamic
        self._waiting: list[_Stored] | None = None
        self._frames: dict[bytes, Frame] = {}
        self._misses: list[str] = []

    @property
    def may_load(self) -> bool:
        return self._waiting != []

    def take_misses(self) -> list[str]:
        """Why the last call found no stored capture."""
        misses, self._misses = self._misses, []
        return misses or ["no stored capture serves this call"]

    def load(self, frame_locals: Mapping[str, Any], of_this_program: bool = True) -> Loaded | None:
        """Return a stored capture that holds for this call. One that cannot hold for a later call is tried once.

        Unless `of_this_program`, a capture that another script stored counts too, if that script's files are unchanged.
        """
        if self._waiting is None:
            self._waiting = sorted(filter(None, self._slots().values()), key=lambda each: -each.made)
        self._misses = [] if self._waiting else ["no capture of this model is stored"]
        conditions = functools.cache(self.conditions)
        for stored in list(self._waiting) if global_state.is_ordinary() else ():
            try:
                loaded = self._load(stored, frame_locals, conditions, of_this_program)
            except Exception as error:
                self._misses.append(str(error))
                if not (isinstance(error, Mismatch) and error.about_call):
                    self._waiting.remove(stored)
            else:
                self._waiting.remove(stored)
                return loaded
        return None

    def conditions(self) -> dict[str, str]:
        """By name, what a capture depends on besides the model, its inputs and the modes. Raises `Unkeyable`."""
        options = {name: each for name, each in vars(self._backend).items() if name not in ("cache", "observer")}
        return {
            "the CPU, the GPU, or the version of Python or torch": f"{machine()} {gpus()}",
            "an installed package": source_files.installed_packages(),
            "the backend's passes or options": key_of([options, self._dynamic]),
            "a setting of torch's": key_of(global_state.settings()),
            "a patch on torch": key_of(libraries.patches()),
        }

    def save(self, capture: Capture, draft: Draft) -> None:
        """Store a capture, or raise with the reason why it cannot be."""
        if draft.program is None:
            raise Unkeyable("there is no graph to compile")
        describe = Descriptions()
        frame = capture.frame(describe)
        unguarded = ClosureDigest(describe).of_traced(capture.reuse.inlined.functions)
        if uncovered := describe.uncovered(capture.traced_code()):
            raise Unkeyable(f"a change to {uncovered[0].co_name} in {uncovered[0].co_filename} could not be seen")
        code, called = draft.program.dumps()
        graph_key = hashlib.sha256(code).hexdigest()
        stored = _Stored(
            time.time(),
            draft.modes,
            draft.conditions,
            _op_keys({*called, *draft.ops}),
            called,
            pickling.dumps(frame)[0],
            unguarded,
            graph_key,
            source_files.loaded(capture.traced_code()),
            frozenset(function.__qualname__ for function in capture.reuse.inlined.functions),
        )
        self._cache.put("graph", graph_key, code)
        made = {key: each.made if each else 0 for key, each in self._slots().items()}
        self._cache.put("start", min(made, key=made.__getitem__), pickle.dumps(stored))

    def _slots(self) -> dict[str, _Stored | None]:
        key = f"{name_of(self._model)} {_structure(self._model)} {place()} {own_version()}"
        found = {slot: self._cache.get("start", slot) for slot in (f"{key} {number}" for number in range(_SLOTS))}
        return {slot: None if each is None else pickle.loads(each) for slot, each in found.items()}

    def _load(
        self,
        stored: _Stored,
        frame_locals: Mapping[str, Any],
        conditions: Callable[[], dict[str, str]],
        of_this_program: bool,
    ) -> Loaded:
        _require_equal(stored.modes, global_state.modes(), about_call=True)
        if stored.frame not in self._frames:
            _require_equal(stored.conditions, conditions(), about_call=False)
            self._frames[stored.frame] = pickle.loads(stored.frame)
        frame, describe = self._frames[stored.frame], Descriptions()
        holds = frame.check(self._function, frame_locals, describe)
        if ClosureDigest(describe).of_named(stored.held[0]) != stored.held[1]:
            raise Mismatch("a default or a closure of a function has changed", about_call=False)
        _require_equal(stored.conditions, conditions(), about_call=False)
        _require_equal(stored.ops, _op_keys(stored.ops), about_call=False)
        if path := source_files.first_changed(stored.files, of_this_program):
            raise Mismatch(f"{path} has changed, or was not loaded before", about_call=False)
        code = self._cache.get("graph", stored.graph_key)
        if code is None:
            raise Mismatch("the compiled code is damaged, or has made room for other entries", about_call=False)
        program = Program.loads(code, stored.called, self._cache)
        assert program.alias_guard is not None and program.bare_call is not None
        run = program.alias_guard.guarding(functools.partial(program.bare_call, program), otherwise=_refuse)
        same_modes, same_ops = global_state.same_modes(), _same_ops(stored.ops)
        return Loaded(
            lambda given: same_modes() and holds(given) and same_ops(),
            frame.function(self._function, run),
            program.digest,
            [function for function in describe.functions if function.__qualname__ in stored.traced],
            describe.classes,
        )


def name_of(model: Any) -> str:
    named = model if hasattr(model, "__qualname__") else type(getattr(model, "__self__", model))
    return f"{named.__module__}.{named.__qualname__}"


def _structure(model: Any) -> str:
    """Keeps apart the captures of one class at different sizes. The guards would tell them apart too."""
    module = getattr(model, "__self__", model)
    parameters = module.named_parameters() if isinstance(module, torch.nn.Module) else ()
    return str([(name, tuple(each.shape)) for name, each in parameters if not torch.nn.parameter.is_lazy(each)])


def _op_keys(names: Iterable[str]) -> dict[str, str]:
    packets = {name: operators.find_packet(name) for name in sorted(names) if not name.startswith("aten::")}
    return {name: "missing" if packet is None else key_of(packet) for name, packet in packets.items()}


def _same_ops(names: Iterable[str]) -> Callable[[], bool]:
    """A test that none has been registered again."""
    own = [(op, op.reference) for name in names if (op := ops.lookup(name)) is not None]
    return lambda: all(op.reference is reference for op, reference in own)


def _require_equal(stored: Mapping[str, Any], present: Mapping[str, Any], about_call: bool) -> None:
    for name, value in present.items():
        if stored.get(name) != value:
            raise Mismatch(f"{name} has changed", about_call)


def _refuse(*inputs: Any) -> NoReturn:
    raise Overlapping
