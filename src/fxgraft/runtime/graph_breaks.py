"""The graph breaks that Dynamo meets during a call, each with its line of source and its reason."""

from __future__ import annotations

import functools
import logging
import re
from dataclasses import replace

from torch import fx

from fxgraft._torch import compiled_calls
from fxgraft._torch.compiled_calls import Stack
from fxgraft.graph.source import innermost
from fxgraft.observer import GraphBreak, Where

log = logging.getLogger(__name__)

OWN_FRAME = "compiled_model_"
"""How the name begins of a frame that `fg.compile` calls a model from."""

_EXPLAINED = re.compile(r"(.*)\n\s*Explanation: (.*)")
_AT_LIMIT = re.compile("recompile.limit")


class BreakWatch:
    """A watch gathers what Dynamo meets from now on. It meets a graph break only in a call that compiles."""

    def __init__(self) -> None:
        self._mark = compiled_calls.latest_notes()

    def has_news(self) -> bool:
        return bool(compiled_calls.breaks_since(self._mark))

    def breaks(self) -> list[GraphBreak]:
        """Return one break for each line. Dynamo meets it again in each frame that leads there."""
        found: dict[Where, GraphBreak] = {}
        for message, stack in compiled_calls.breaks_since(self._mark):
            if not _AT_LIMIT.search(message) and not message.startswith("DDP"):
                first = found.setdefault((new := graph_break(message, stack)).where, new)
                found[new.where] = replace(first, lines=first.lines | new.lines)
        return list(found.values())

    def at_limit(self) -> list[str]:
        """Name each function that Dynamo has given up on for having compiled it too often."""
        frames = [stack[0] for message, stack in compiled_calls.breaks_since(self._mark) if _AT_LIMIT.search(message)]
        return ["the model" if own.name.startswith(OWN_FRAME) else f"{own.name} in {own.filename}" for own in frames]


def log_break(captured: fx.GraphModule) -> None:
    """Log, once in a process, the break that a graph ends in. A plain `torch.compile` has no other place for it."""
    if (ending := ending_of(captured)) is not None:
        _warn_once(str(ending))


def ending_of(captured: fx.GraphModule) -> GraphBreak | None:
    """Return the graph break that a captured graph ends in. A cut at one of DDP's buckets is none of the model's."""
    ending = compiled_calls.ending_break(captured)
    return None if ending is None or ending[0].startswith("DDP") else graph_break(*ending)


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("There is a %s", text)


def graph_break(message: str, stack: Stack) -> GraphBreak:
    """Make a record from Dynamo's message, of which the first heading and its explanation are kept."""
    explained = _EXPLAINED.search(message)
    reason = f"{explained[1].strip().rstrip('.')}: {explained[2]}" if explained else message.strip().partition("\n")[0]
    if reason.startswith(("generic_jump", "Data-dependent branching")):
        reason = "Data-dependent branching: the code branches on the value of a tensor"
    frames = [(frame.filename, frame.lineno or 0, frame.line or "") for frame in stack]
    return GraphBreak(Where("", *innermost(frames)), reason.strip(), lines=frozenset(frame[:2] for frame in frames))
