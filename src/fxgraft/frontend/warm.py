"""Storing a captured frame with its compiled code, so that a later process skips both."""

from __future__ import annotations

import functools
import hashlib
import itertools
import logging
import pickle
import time
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxgraft import ops
from fxgraft.backend import Backend
from fxgraft.cache import source_files
from fxgraft.cache.code_digest import code_digest, names_in
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.cache.machine import own_version, place
from fxgraft.cache.store import Cache
from fxgraft.capture import global_state
from fxgraft.capture.frame import Capture, CapturedFrame, has_code_for
from fxgraft.capture.guards.closure_digest import ClosureDigest
from fxgraft.capture.guards.descriptions import Descriptions
from fxgraft.capture.guards.serialized import GuardCheck, Mismatch
from fxgraft.capture.module_calls import module_of, owner_of
from fxgraft.errors import headline
from fxgraft.frontend.conditions import Conditions, StoredConditions, op_keys
from fxgraft.kernels import native
from fxgraft.runtime import pickling
from fxgraft.runtime.program import Program

log = logging.getLogger(__name__)

AWAITS_BACKWARD = "the call needs gradients, and its backward pass has not run"

_SLOTS = 16
"""The most captures that are kept for one model: other sizes, modes, backends or machines."""
_LOADS = 8
"""How often a later frame's capture is loaded. Its guards are bound to objects, and each caller may bring its own."""
_LAID_OUT_BY_THREADS = {"aten::conv3d", "aten::conv_transpose3d", "aten::convolution"}
"""With one thread torch may pick another kernel for these, whose result has other strides."""


@dataclass
class Draft:
    """Gathers what it takes to store one capture: the state as it began, its graph's ops, and the program."""

    capture: Capture
    obstacle: str | None
    """Why it cannot be stored."""
    modes: Mapping[str, Any] = field(default_factory=dict)
    conditions: StoredConditions | None = None
    ops: set[str] = field(default_factory=set)
    program: Program | None = None


@dataclass(frozen=True)
class StoredCapture:
    """Holds a capture from the cache, for the calls that it `serves`."""

    serves: GuardCheck
    frame: CapturedFrame
    graph: Callable[..., Sequence[Any]] | None
    program: Program | None
    """A frame may reach a graph break before it has called any op."""
    functions: Collection[types.FunctionType]
    classes: Collection[type]
    """The functions that were traced and the classes that were met, as this process has them."""


@dataclass(frozen=True)
class _Entry:
    made: float
    modes: Mapping[str, Any]
    conditions: StoredConditions
    pickled_frame: bytes
    is_whole: bool
    closures: tuple[Mapping[str, bool], Sequence[tuple[str, str]]]
    files: source_files.SourceFiles
    traced: Mapping[str, Collection[str]]
    """The digests of the traced functions, by name."""
    trains: bool
    ops: Mapping[str, str] = field(default_factory=dict)
    """The fingerprint of each op that is not torch's own."""
    called: dict[str, bool] = field(default_factory=dict)
    graph_key: str | None = None

    @functools.cached_property
    def frame(self) -> CapturedFrame:
        """Unpickle the frame, which imports modules and needs the Python and the torch that stored it."""
        return pickle.loads(self.pickled_frame)


class WarmStarts:
    """Stores and loads the captures of one frame: a model's frame function, or one that follows a graph break.

    `subject` is the model or the later frame's code, and `home` the frame's globals in this process. `told` holds
    the arguments of `fg.compile` that a capture depends on.
    """

    def __init__(
        self, cache: Cache, subject: Any, home: dict[str, Any], backend: Backend, told: Mapping[str, Any]
    ) -> None:
        self._cache, self._subject, self._home = cache, subject, home
        self._backend, self._told = backend, told
        self.is_later = isinstance(subject, types.CodeType)
        self._waiting: list[_Entry] | None = None
        self._loads: Counter[float] = Counter()
        self._latest: _Entry | None = None
        self._misses: list[str] = []
        self._made: list[tuple[_Entry, CapturedFrame, Program, Mapping[str, Any]]] = []

    @property
    def may_load(self) -> bool:
        return self._waiting != []

    def look_again(self) -> None:
        """Have the next `load` read the cache, to which another process has added."""
        self._waiting = None

    def take_misses(self, frame_locals: Mapping[str, Any]) -> list[str]:
        """Return why a call found no stored capture. If none was left to try, that is why the last one loaded fails."""
        misses, self._misses = self._misses, []
        if not misses and self._latest is not None:
            try:
                _require_modes(self._latest)
                self._latest.frame.check(self._home, frame_locals, Descriptions())
            except (Mismatch, Unkeyable) as error:
                return [str(error)]
        return misses or ["no stored capture serves this call"]

    def load(self, frame_locals: Mapping[str, Any], of_this_program: bool = True) -> StoredCapture | None:
        """Return a stored capture that holds for this call. One that cannot hold for a later call is tried once.

        Unless `of_this_program`, a capture that another script stored counts too, if that script's files are unchanged.
        """
        if self._waiting is None:
            entries = filter(None, _slots(self._cache, self._key()).values())
            self._waiting = sorted(entries, key=lambda entry: (not entry.is_whole, -entry.made))
        subject = "it" if self.is_later else "this model"
        self._misses = [] if self._waiting or self._latest else [f"no capture of {subject} is stored"]
        conditions = functools.cache(lambda: Conditions(self._backend, self._told))
        for entry in list(self._waiting) if global_state.is_ordinary() else ():
            try:
                _require_modes(entry)
                conditions().require(entry.conditions)
                loaded = self._load(entry, frame_locals, of_this_program)
            except Exception as error:
                self._misses.append(str(error) if isinstance(error, (Mismatch, Unkeyable)) else headline(error))
                if not (isinstance(error, Mismatch) and error.about_call):
                    self._waiting.remove(entry)
            else:
                self._latest = entry
                self._loads[entry.made] += 1
                if self._loads[entry.made] >= (_LOADS if self.is_later else 1):
                    self._waiting.remove(entry)
                return loaded
        return None

    def adopt(self, frame_locals: Mapping[str, Any], code: types.CodeType) -> StoredCapture | None:
        """Return a capture of `code` that this process has made and stored, if it serves the call. It is quicker."""
        for made in list(self._made) if global_state.is_ordinary() else ():
            entry, frame, program, constants = made
            try:
                _require_modes(entry)
                holds = frame.check(self._home, frame_locals, describe := Descriptions())
            except Mismatch as error:
                self._made = [other for other in self._made if error.about_call or other is not made]
                continue
            self._made = [other for other in self._made if other is not made]
            return _stored(entry, frame, program, constants, _until_reset(holds, code), describe)
        return None

    def begin(self, draft: Draft) -> None:
        """Note the state in which a capture begins."""
        try:
            draft.modes, draft.conditions = global_state.modes(), Conditions(self._backend, self._told).stored()
        except Unkeyable as error:
            draft.obstacle = str(error)

    def save(self, draft: Draft, at_backward: Callable[[str | None], None]) -> str | None:
        """Store a capture, or return why it cannot be. After `AWAITS_BACKWARD`, `at_backward` gets the answer."""
        return _obstacle_to(self._save, draft, at_backward)

    def _save(self, draft: Draft, at_backward: Callable[[str | None], None]) -> str | None:
        capture, program, describe = draft.capture, draft.program, Descriptions()
        if program is None and not self.is_later and capture.graph_break() is None:
            raise Unkeyable("there is no graph to compile")
        assert draft.conditions is not None
        constants = capture.assumed_tensors()
        if program and program.convention and (held := program.convention.constants - constants.keys()):
            raise Unkeyable(f"the graph holds the tensor {min(held)}")
        aliases = program and program.alias_guard
        frame = capture.frame(describe, [aliases.test] if aliases and aliases.storages > 1 else [], self.is_later)
        if frame.graph_name is not None and program is None:
            raise Unkeyable("Dynamo has compiled the graph apart from our stages")
        inlined, codes = capture.reuse.unguarded.inlined, capture.traced_code()
        closures = ClosureDigest(describe).of_traced(inlined)
        if uncovered := describe.uncovered(codes):
            raise Unkeyable(f"a change to {uncovered[0].co_name} in {uncovered[0].co_filename} could not be seen")
        names = {name for code in (*codes, capture.code) for name in names_in(code)}
        counts_threads = "get_num_threads" in names or not draft.ops.isdisjoint(_LAID_OUT_BY_THREADS)
        entry = _Entry(
            made=time.time(),
            modes={
                name: value for name, value in draft.modes.items() if counts_threads or name != global_state.THREADS
            },
            conditions=draft.conditions,
            pickled_frame=pickling.dumps(frame)[0],
            is_whole=frame.graph_break is None,
            closures=closures,
            files=source_files.loaded(codes),
            traced=_digests_by_name(inlined),
            trains=program is not None and program.is_forward,
        )
        complete = functools.partial(_with_program, entry, program, draft.ops, self._shared())
        write = functools.partial(_write, self._cache, self._key())
        if program is not None and program.is_forward and program.backward is None:
            program.on_backward = lambda obstacle: at_backward(obstacle or _obstacle_to(lambda: write(*complete())))
            return AWAITS_BACKWARD
        entry, code = complete()
        if program is not None and entry.is_whole and not (self.is_later or entry.trains):
            self._made.append((entry, frame, program, constants))
        return write(entry, code)

    def _shared(self) -> tuple[object, Sequence[object]]:
        """Return what a stored program refers to, and each process has for itself."""
        backend = self._backend
        return (backend.passes, backend.tune), [self._cache, *(backend.offload.delegates if backend.offload else ())]

    def _key(self) -> str:
        subject = self._subject
        if self.is_later:
            own = subject.co_name, code_digest(subject), Descriptions().home(self._home)
        else:
            own = name_of(subject), _structure(subject), ""
        return f"{own} {place()} {own_version()}"

    def _load(self, entry: _Entry, frame_locals: Mapping[str, Any], of_this_program: bool) -> StoredCapture:
        frame, describe = entry.frame, Descriptions()
        try:
            holds = frame.check(self._home, frame_locals, describe)
        except Mismatch as error:
            if (edited := _edited(describe.functions, entry)) is None:
                raise
            where = f"{edited.__qualname__} in {edited.__code__.co_filename}"
            raise Mismatch(f"the code of {where} has changed", error.about_call) from None
        for then, now in itertools.zip_longest(entry.closures[1], ClosureDigest(describe).of_named(entry.closures[0])):
            if then != now:
                raise Mismatch(f"a default or a closure of {(then or now)[0]} has changed", self.is_later)
        native.load_for(entry.ops, self._cache)
        for name, key in op_keys(entry.ops, entry.trains).items():
            if key != entry.ops[name]:
                raise Mismatch(f"{name} has changed")
        if path := source_files.first_changed(entry.files, of_this_program):
            raise Mismatch(f"{path} has changed, or was not loaded before")
        constants, program = frame.assumed_tensors(self._home, frame_locals), None
        if entry.graph_key is not None:
            code = self._cache.get("graph", entry.graph_key)
            if code is None:
                raise Mismatch("the compiled code is damaged, or has made room for other entries")
            program = Program.loads(code, entry.called, self._cache, *self._shared())
        return _stored(entry, frame, program, constants, holds, describe)


def _slots(cache: Cache, key: str) -> dict[str, _Entry | None]:
    found = {slot: cache.get("start", slot) for slot in (f"{key} {number}" for number in range(_SLOTS))}
    return {slot: None if data is None else pickle.loads(data) for slot, data in found.items()}


def _with_program(entry: _Entry, program: Program | None, captured_ops: set[str], shared: Any) -> tuple[_Entry, bytes]:
    """Return the entry with all that it says of its program, and the program's pickle."""
    if program is None:
        return entry, b""
    code, called = program.dumps(*shared)
    keys = op_keys({*called, *captured_ops}, entry.trains)
    return replace(entry, ops=keys, called=called, graph_key=hashlib.sha256(code).hexdigest()), code


def _write(cache: Cache, key: str, entry: _Entry, code: bytes) -> str | None:
    if entry.graph_key is not None and (obstacle := cache.put("graph", entry.graph_key, code)):
        return obstacle
    made = {slot: stored.made if stored else 0 for slot, stored in _slots(cache, key).items()}
    return cache.put("start", min(made, key=made.__getitem__), pickle.dumps(entry))


def _stored(
    entry: _Entry,
    frame: CapturedFrame,
    program: Program | None,
    constants: Mapping[str, Any],
    holds: GuardCheck,
    describe: Descriptions,
) -> StoredCapture:
    same_modes, same_ops = global_state.same_modes(), _same_ops(entry.ops)
    return StoredCapture(
        lambda given: same_modes() and holds(given) and same_ops(),
        frame,
        program and program.in_place_of_graph(constants),
        program,
        [function for function in describe.functions if _name(function) in entry.traced],
        describe.classes,
    )


def _obstacle_to(store: Callable[..., str | None], *args: Any) -> str | None:
    try:
        return store(*args)
    except Exception as error:
        log.debug("The capture could not be stored", exc_info=True)
        return str(error) if isinstance(error, Unkeyable) else headline(error)


def name_of(model: Any) -> str:
    named = model if hasattr(model, "__qualname__") else type(owner_of(model))
    return f"{named.__module__}.{named.__qualname__}"


def _structure(model: Any) -> str:
    """Return the weights' shapes, so that one class at different sizes does not compete for slots."""
    parameters = () if (module := module_of(model)) is None else module.named_parameters()
    return str([(name, tuple(weight.shape)) for name, weight in parameters if not torch.nn.parameter.is_lazy(weight)])


def _name(function: types.FunctionType) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _digests_by_name(functions: Iterable[types.FunctionType]) -> dict[str, set[str]]:
    """Return the digests of the functions, and of those that they wrap, which have the same names."""
    found: dict[str, set[str]] = {}
    for function in functions:
        wrapped: Any = function
        while isinstance(wrapped, types.FunctionType) and code_digest(wrapped) not in found.get(_name(wrapped), ()):
            found.setdefault(_name(wrapped), set()).add(code_digest(wrapped))
            wrapped = getattr(wrapped, "__wrapped__", None)
    return found


def _edited(functions: Collection[types.FunctionType], entry: _Entry) -> types.FunctionType | None:
    """Return a function with a traced one's name, if none so named has its code: getter and setter share one."""
    now = _digests_by_name(functions)
    named = (function for function in functions if _name(function) in entry.traced and function.__name__ != "<lambda>")
    return next((found for found in named if now[_name(found)].isdisjoint(entry.traced[_name(found)])), None)


def _until_reset(holds: GuardCheck, code: types.CodeType) -> GuardCheck:
    return lambda given: holds(given) and has_code_for(code)


def _same_ops(names: Iterable[str]) -> Callable[[], bool]:
    """Return a test that none of the ops has been registered again, or been given another backward."""
    own = [(op, op.reference, getattr(op, "formula", None)) for name in names if (op := ops.lookup(name)) is not None]
    return lambda: all(op.reference is body and getattr(op, "formula", None) is formula for op, body, formula in own)


def _require_modes(entry: _Entry) -> None:
    now = global_state.modes()
    for name, value in entry.modes.items():
        if now.get(name) != value:
            raise Mismatch(f"{name} has changed", about_call=True)
