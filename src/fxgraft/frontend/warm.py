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
from fxgraft.capture.frame import Capture, CapturedFrame, ModelCall, has_code_for
from fxgraft.capture.guards.closure_digest import ClosureDigest
from fxgraft.capture.guards.descriptions import Descriptions
from fxgraft.capture.guards.serialized import GuardCheck, Mismatch
from fxgraft.errors import headline
from fxgraft.kernels import native
from fxgraft.runtime import pickling
from fxgraft.runtime.program import Program

log = logging.getLogger(__name__)

_SLOTS = 16
"""The most captures that are kept for one model: other sizes, modes, backends or machines."""


@dataclass
class Draft:
    """Gathers what it takes to store one capture: the state as it began, its graph's ops, and the program."""

    capture: Capture
    obstacle: str | None
    """Why it cannot be stored."""
    modes: Mapping[str, Any] = field(default_factory=dict)
    conditions: Mapping[str, str] = field(default_factory=dict)
    ops: set[str] = field(default_factory=set)
    program: Program | None = None


class Overlapping(Exception):
    """A stored capture has not run, as a written input shares storage with another."""


@dataclass(frozen=True)
class StoredCapture:
    """Runs the calls that it `serves` on a capture from the cache."""

    serves: Callable[[Mapping[str, Any]], bool]
    call: ModelCall
    digest: str | None
    """That of the `Listing` of the graph after the last pass, if its sizes are fixed."""
    program: Program
    functions: Collection[types.FunctionType]
    classes: Collection[type]
    """The functions that were traced and the classes that were met, as this process has them."""


@dataclass(frozen=True)
class _Entry:
    made: float
    modes: Mapping[str, Any]
    conditions: Mapping[str, str]
    ops: Mapping[str, str]
    """The fingerprint of each op that is not torch's own."""
    called: dict[str, bool]
    pickled_frame: bytes
    closures: tuple[Mapping[str, bool], str]
    graph_key: str
    files: source_files.SourceFiles
    traced: frozenset[str]

    @functools.cached_property
    def frame(self) -> CapturedFrame:
        """Unpickle the frame, which imports modules and needs the Python and the torch that stored it."""
        return pickle.loads(self.pickled_frame)


class WarmStarts:
    """Stores and loads the captures of one model. `function` is its frame function in this process."""

    def __init__(self, cache: Cache, model: Any, function: Any, backend: Backend, dynamic: object) -> None:
        self._cache, self._model, self._function = cache, model, function
        self._backend, self._dynamic = backend, dynamic
        self._waiting: list[_Entry] | None = None
        self._misses: list[str] = []
        self._made: list[tuple[_Entry, CapturedFrame, Program]] = []

    @property
    def may_load(self) -> bool:
        return self._waiting != []

    def take_misses(self) -> list[str]:
        """Return why the last call found no stored capture."""
        misses, self._misses = self._misses, []
        return misses or ["no stored capture serves this call"]

    def load(self, frame_locals: Mapping[str, Any], of_this_program: bool = True) -> StoredCapture | None:
        """Return a stored capture that holds for this call. One that cannot hold for a later call is tried once.

        Unless `of_this_program`, a capture that another script stored counts too, if that script's files are unchanged.
        """
        if self._waiting is None:
            self._waiting = sorted(filter(None, self._slots().values()), key=lambda entry: -entry.made)
        self._misses = [] if self._waiting else ["no capture of this model is stored"]
        conditions = functools.cache(self._conditions)
        for entry in list(self._waiting) if global_state.is_ordinary() else ():
            try:
                _require_equal(entry.modes, global_state.modes(), about_call=True)
                _require_equal(entry.conditions, conditions())
                loaded = self._load(entry, frame_locals, of_this_program)
            except Exception as error:
                self._misses.append(str(error))
                if not (isinstance(error, Mismatch) and error.about_call):
                    self._waiting.remove(entry)
            else:
                self._waiting.remove(entry)
                return loaded
        return None

    def adopt(self, frame_locals: Mapping[str, Any]) -> StoredCapture | None:
        """Return a capture that this process has made and stored, if it serves the call. So it runs sooner."""
        for made in list(self._made) if global_state.is_ordinary() else ():
            entry, frame, program = made
            try:
                _require_equal(entry.modes, global_state.modes(), about_call=True)
                holds = frame.check(self._function, frame_locals, describe := Descriptions())
            except Mismatch as error:
                self._made = [other for other in self._made if error.about_call or other is not made]
                continue
            self._made = [other for other in self._made if other is not made]
            return self._stored(entry, frame, program, _until_reset(holds, self._function.__code__), describe)
        return None

    def _conditions(self) -> dict[str, str]:
        """Return what a capture depends on besides the model, its inputs and the modes, or raise `Unkeyable`."""
        options = {name: value for name, value in vars(self._backend).items() if name not in ("cache", "observer")}
        return {
            "the CPU, the GPU, or the version of Python or torch": f"{machine()} {gpus()}",
            "an installed package": source_files.installed_packages(),
            "the backend's passes or options": key_of([options, self._dynamic]),
            "a setting of torch's": key_of(global_state.settings()),
            "a patch on torch": key_of(libraries.patches()),
        }

    def begin(self, draft: Draft) -> None:
        """Note the state in which a capture begins."""
        try:
            draft.modes, draft.conditions = global_state.modes(), self._conditions()
        except Unkeyable as error:
            draft.obstacle = str(error)

    def save(self, draft: Draft) -> str | None:
        """Store a capture, or return why it cannot be."""
        try:
            self._save(draft.capture, draft)
        except Exception as error:
            log.debug("The capture could not be stored", exc_info=True)
            return str(error) if isinstance(error, Unkeyable) else headline(error)
        return None

    def _save(self, capture: Capture, draft: Draft) -> None:
        if draft.program is None:
            raise Unkeyable("there is no graph to compile")
        describe = Descriptions()
        frame = capture.frame(describe)
        closures = ClosureDigest(describe).of_traced(capture.reuse.unguarded.inlined)
        if uncovered := describe.uncovered(capture.traced_code()):
            raise Unkeyable(f"a change to {uncovered[0].co_name} in {uncovered[0].co_filename} could not be seen")
        code, called = draft.program.dumps((self._backend.passes, self._backend.tune))
        entry = _Entry(
            made=time.time(),
            modes=draft.modes,
            conditions=draft.conditions,
            ops=_op_keys({*called, *draft.ops}),
            called=called,
            pickled_frame=pickling.dumps(frame)[0],
            closures=closures,
            graph_key=hashlib.sha256(code).hexdigest(),
            files=source_files.loaded(capture.traced_code()),
            traced=frozenset(function.__qualname__ for function in capture.reuse.unguarded.inlined),
        )
        self._made.append((entry, frame, draft.program))
        self._cache.put("graph", entry.graph_key, code)
        made = {key: entry.made if entry else 0 for key, entry in self._slots().items()}
        self._cache.put("start", min(made, key=made.__getitem__), pickle.dumps(entry))

    def _slots(self) -> dict[str, _Entry | None]:
        key = f"{name_of(self._model)} {_structure(self._model)} {place()} {own_version()}"
        found = {slot: self._cache.get("start", slot) for slot in (f"{key} {number}" for number in range(_SLOTS))}
        return {slot: None if data is None else pickle.loads(data) for slot, data in found.items()}

    def _load(self, entry: _Entry, frame_locals: Mapping[str, Any], of_this_program: bool) -> StoredCapture:
        frame, describe = entry.frame, Descriptions()
        holds = frame.check(self._function, frame_locals, describe)
        if ClosureDigest(describe).of_named(entry.closures[0]) != entry.closures[1]:
            raise Mismatch("a default or a closure of a function has changed")
        native.load_for(entry.ops, self._cache)
        _require_equal(entry.ops, _op_keys(entry.ops))
        if path := source_files.first_changed(entry.files, of_this_program):
            raise Mismatch(f"{path} has changed, or was not loaded before")
        code = self._cache.get("graph", entry.graph_key)
        if code is None:
            raise Mismatch("the compiled code is damaged, or has made room for other entries")
        program = Program.loads(code, entry.called, self._cache, (self._backend.passes, self._backend.tune))
        return self._stored(entry, frame, program, holds, describe)

    def _stored(
        self, entry: _Entry, frame: CapturedFrame, program: Program, holds: GuardCheck, describe: Descriptions
    ) -> StoredCapture:
        assert program.alias_guard is not None and program.bare_call is not None
        run = program.alias_guard.guarding(functools.partial(program.bare_call, program), otherwise=_refuse)
        same_modes, same_ops = global_state.same_modes(), _same_ops(entry.ops)
        return StoredCapture(
            lambda given: same_modes() and holds(given) and same_ops(),
            frame.function(self._function, run),
            program.digest,
            program,
            [function for function in describe.functions if function.__qualname__ in entry.traced],
            describe.classes,
        )


def name_of(model: Any) -> str:
    named = model if hasattr(model, "__qualname__") else type(getattr(model, "__self__", model))
    return f"{named.__module__}.{named.__qualname__}"


def _structure(model: Any) -> str:
    """Return the weights' shapes, so that one class at different sizes does not compete for slots."""
    module = getattr(model, "__self__", model)
    parameters = module.named_parameters() if isinstance(module, torch.nn.Module) else ()
    return str([(name, tuple(weight.shape)) for name, weight in parameters if not torch.nn.parameter.is_lazy(weight)])


def _op_keys(names: Iterable[str]) -> dict[str, str]:
    packets = {name: operators.find_packet(name) for name in sorted(names) if not name.startswith("aten::")}
    return {name: "missing" if packet is None else key_of(packet) for name, packet in packets.items()}


def _until_reset(holds: GuardCheck, code: types.CodeType) -> GuardCheck:
    return lambda given: holds(given) and has_code_for(code)


def _same_ops(names: Iterable[str]) -> Callable[[], bool]:
    """Return a test that none of the ops has been registered again."""
    own = [(op, op.reference) for name in names if (op := ops.lookup(name)) is not None]
    return lambda: all(op.reference is reference for op, reference in own)


def _require_equal(entry: Mapping[str, Any], present: Mapping[str, Any], about_call: bool = False) -> None:
    for name, value in present.items():
        if entry.get(name) != value:
            raise Mismatch(f"{name} has changed", about_call)


def _refuse(*inputs: Any) -> NoReturn:
    raise Overlapping
