"""Recording code as a CUDA graph, and replaying it so that a caller cannot tell.

Torch's CUDA graph trees cannot do this job. They overwrite outputs that the caller keeps, never drop a recording, skip
code that mutates an input which is not marked static, and count steps by Dynamo's calls, which a warm start skips.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import cuda, storages
from fxgraft.errors import headline
from fxgraft.observer import Code
from fxgraft.ops.comparing import spanned

log = logging.getLogger(__name__)

MOST_RECORDINGS = 64

counts: Counter[str] = Counter()
"""How many "recordings", "replays" and "failures" this process has had."""


class Recorder:
    """Captures the graphs of one GPU. They share their memory, so they replay one at a time, under `lock`."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._replay_stream = torch.cuda.current_stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def record(self, code: Code, inputs: Sequence[Any]) -> tuple[Callable[[], None], Sequence[Any]]:
        """Capture a call without running it. Return what replays it, and the outputs that each replay overwrites."""
        neighbour = next(iter(self._graphs), None)  # A pool cannot be used again once its last graph is gone.
        pool = torch.cuda.graph_pool_handle() if neighbour is None else neighbour.pool()
        try:
            graph, outputs = self._capture(lambda: code(*inputs), pool)
        except Exception:
            self._graphs.clear()
            cuda.abandon_capture(self._device, pool)
            # The random generator refuses to draw until a capture has ended well.
            self._capture(lambda: torch.zeros(1, device=self._device), None)
            raise
        self._graphs.add(graph)
        return graph.replay, outputs

    def wait_for_last_replay(self) -> None:
        """Have the current stream wait, if the last replay was on another."""
        stream = torch.cuda.current_stream(self._device)
        if stream != self._replay_stream:
            stream.wait_stream(self._replay_stream)
            self._replay_stream = stream

    def _capture(self, call: Callable[[], Any], pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
        callers_mode = torch.inference_mode(torch.is_inference_mode_enabled())
        with (
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),  # After a failure, `torch.cuda.graph` would not put the caller's back.
            torch.inference_mode(False),  # The generator's state is made here, and later written in either mode.
        ):
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
            with capture, callers_mode, torch.no_grad():
                outputs = call()
        return graph, outputs


recorder_for: Callable[[torch.device], Recorder] = functools.cache(Recorder)


@dataclass(frozen=True)
class _Recording:
    copies: dict[int, Tensor]
    """The inputs that are copied before each replay, by position."""
    replay: Callable[[], None]
    outputs: Sequence[Any]


class Replayed:
    """Runs `code` as it is at the first call with some sizes and addresses, records the second, and replays the rest.

    The inputs at the positions `static` and `mutated` are used where they lie. All others, and the outputs, are copied.
    """

    def __init__(self, code: Code, device: torch.device, static: Sequence[int], mutated: Sequence[int]) -> None:
        self._code, self._device, self._static, self._mutated = code, device, static, mutated
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._warmed_up: OrderedDict[Hashable, None] = OrderedDict()
        self._numbers: list[int] | None = None
        self._has_failed = False

    def __call__(self, *args: Any) -> Sequence[Any]:
        recorder = recorder_for(self._device)
        if self._has_failed or recorder.is_capturing():  # The caller's own graph takes the kernels themselves.
            return self._code(*args)
        with recorder.lock:
            recording = self._recording_for(args, recorder)
            if recording is not None:
                recorder.wait_for_last_replay()
                for position, copy in recording.copies.items():
                    spanned(copy).copy_(spanned(args[position]))
                recording.replay()
                counts["replays"] += 1
                return [_copy(output) if isinstance(output, Tensor) else output for output in recording.outputs]
        return self._code(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayed, (self._code, self._device, self._static, self._mutated)

    def _key(self, args: Sequence[Any]) -> Hashable:
        """Return what a recording holds fixed. The guards fix all else, and each dynamic size is an argument."""
        if self._numbers is None:
            self._numbers = [at for at, arg in enumerate(args) if not isinstance(arg, Tensor)]
        pick = args.__getitem__
        read = map(storages.address_for_reading, map(pick, self._static))
        written = map(Tensor.data_ptr, map(pick, self._mutated))  # This tells a `WriteWatch`, as a replay cannot.
        return *map(pick, self._numbers), *read, *written

    def _recording_for(self, args: Sequence[Any], recorder: Recorder) -> _Recording | None:
        key = self._key(args)
        if (recording := self._recordings.get(key)) is not None:
            self._recordings.move_to_end(key)
            return recording
        warm_up = key, threading.get_ident()  # A library cannot make a thread's handle during a capture.
        if warm_up not in self._warmed_up:
            _remember(self._warmed_up, warm_up, None)
            return None
        del self._warmed_up[warm_up]
        try:
            recording = self._record(args, recorder)
        except Exception as error:
            self._has_failed = True
            self._recordings.clear()
            counts["failures"] += 1
            log.warning("A CUDA graph could not be captured, so its code runs without one: %s", headline(error))
            return None
        counts["recordings"] += 1
        _remember(self._recordings, key, recording)
        return recording

    def _record(self, args: Sequence[Any], recorder: Recorder) -> _Recording:
        in_place = {*self._static, *self._mutated}
        with torch.inference_mode(False), torch.no_grad():  # Later calls write to them, in either mode.
            copies = {at: _copy(arg) for at, arg in enumerate(args) if isinstance(arg, Tensor) and at not in in_place}
        return _Recording(copies, *recorder.record(self._code, [copies.get(at, arg) for at, arg in enumerate(args)]))


def _remember(known: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    known[key] = value
    if len(known) > MOST_RECORDINGS:
        known.popitem(last=False)


def _copy(tensor: Tensor) -> Tensor:
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    spanned(copy).copy_(spanned(tensor))
    return copy
