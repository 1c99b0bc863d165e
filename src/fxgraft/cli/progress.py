"""Showing on stderr what a long command is doing, and keeping stdout for its result."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Yield a function to call with each step's name: it shows a spinner on a terminal, else a line a new step.

    A step that is not `logged` gets no line. What the user's code prints meanwhile goes to stderr.
    """
    console, start = Console(stderr=True), time.perf_counter()
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    display = Progress(*columns, console=console, transient=True)
    task, seen = display.add_task("Starting"), set()

    def step(name: str, logged: bool = True) -> None:
        display.update(task, description=name)
        if logged and not console.is_terminal and name not in seen:
            seen.add(name)
            console.out(f"[{time.perf_counter() - start:5.1f} s] {name}", highlight=False)

    with _stdout_to_stderr():
        if not console.is_terminal:
            yield step
            return
        with display:
            yield step


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout, and its descriptor too, which a C++ build writes to."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
