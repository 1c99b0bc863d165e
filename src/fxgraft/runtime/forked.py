"""Work in a copy of this process, which sees all as it is now and can change nothing of it.

A compile cannot share a process with running code: it sets torch's flags and patches for all threads, and puts the
random number generators back to where they were when it began.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import pickle
import signal
import stat
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from fxgraft.errors import headline

Finish = Callable[[Any], NoReturn]
"""Ends the copy at once, with a result or an error."""

_SOFT_PAUSE = 1
_NICENESS = 10
_copies: list[Forked] = []


def obstacle() -> str | None:
    """Return why this process cannot be forked, if so."""
    if sys.platform != "linux":
        return "a process can be forked safely only on Linux"
    if torch.accelerator.is_available():
        return "a forked process cannot use the GPU"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "the ranks of a distributed run must stay in step"
    return None


class Forked:
    """Forks now, and runs `work` in the copy once all earlier copies have ended.

    `work` gets what `message` returns at that time, and a `Finish`. `done` gets the outcome, in a thread of its own.
    """

    def __init__(
        self, work: Callable[[Any, Finish], NoReturn], message: Callable[[], Any], done: Callable[[Any], None]
    ) -> None:
        self._is_cancelled = False
        self._channel, theirs = Pipe()
        _before_fork()
        self._pid = os.fork()
        if not self._pid:
            _live(work, theirs)
        theirs.close()
        with contextlib.suppress(OSError):
            os.setpgid(self._pid, self._pid)
        _copies[:] = [copy for copy in _copies if copy.is_running]
        self._ended = threading.Event()
        self._owner, earlier = os.getpid(), list(_copies)
        threading.Thread(target=self._follow, args=(earlier, message, done), name="fxgraft", daemon=True).start()
        _copies.append(self)
        atexit.unregister(_end_all)
        atexit.register(_end_all)  # Last, so that it runs before temporary folders are removed.

    @property
    def is_running(self) -> bool:
        return self._owner == os.getpid() and not self._ended.is_set()

    def wait(self) -> None:
        if self.is_running:
            self._ended.wait()

    def cancel(self) -> None:
        """End the copy and the compilers that it has started. `done` is not called."""
        self._is_cancelled = True
        if self.is_running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGTERM)  # On this signal, a C++ compiler removes what it has half written.

    def _follow(self, earlier: list[Forked], message: Callable[[], Any], done: Callable[[Any], None]) -> None:
        try:
            while earlier:
                earlier.pop().wait()
            try:
                self._channel.send(message())
                outcome = self._channel.recv()
            except (EOFError, OSError):
                outcome = RuntimeError("The compiling process was killed, as happens when memory runs out")
            self._channel.close()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
            if not self._is_cancelled:
                done(outcome)
        finally:
            self._ended.set()


def _end_all() -> None:
    for copy in _copies:
        copy.cancel()
    for copy in _copies:
        copy.wait()


def _before_fork() -> None:
    """Flush what the copy would print again, and end OpenMP's idle threads, for which it would wait for ever."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if (pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)) is not None:
        pause(_SOFT_PAUSE)


def _live(work: Callable[[Any, Finish], NoReturn], channel: Connection) -> NoReturn:
    def finish(outcome: Any) -> NoReturn:
        try:
            channel.send(_portable(outcome) if isinstance(outcome, BaseException) else outcome)
        finally:
            _end_group()

    def watch_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            channel.recv()
        _end_group()

    try:
        _detach(channel.fileno())
        message = channel.recv()
        threading.Thread(target=watch_parent, daemon=True).start()
        work(message, finish)
    except BaseException as error:
        finish(error)


def _detach(kept: int) -> None:
    """Let go of the caller's signals, finalizers, sockets and pipes."""
    os.setpgid(0, 0)  # Ctrl-C is for the caller alone.
    gc.freeze()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.nice(_NICENESS)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, kept}:
        with contextlib.suppress(OSError):
            if not stat.S_ISREG(os.fstat(number).st_mode):
                os.dup2(nowhere, number)


def _end_group() -> NoReturn:
    try:
        os.killpg(os.getpid(), signal.SIGTERM)
    finally:
        os._exit(0)


def _portable(error: BaseException) -> BaseException:
    """Return an error that can be pickled, with its traceback as a note."""
    note = "In the compiling process:\n" + "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(headline(error))
    copy.__notes__ = [note]
    return copy
