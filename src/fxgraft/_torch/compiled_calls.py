"""The call of a `torch.compile`d function that is under way, and what Dynamo has noted of the frames that it met."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, utils
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard, TracingContext

Stack = Sequence[traceback.FrameSummary]
MODULE_CALL = "_call_impl"
"""The method of `nn.Module` that is on the stack once for each module that is running."""


def _is_wrapper(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame)


def callers() -> list[FrameType]:
    """Return the frames from the innermost compiled function's wrapper down to here, or to where Dynamo took over."""
    frames = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        frames.append(frame)
        if _is_wrapper(frame):
            return list(itertools.takewhile(lambda frame: frame.f_globals is not vars(convert_frame), frames[::-1]))
    return []


def is_whole_call(captured: torch.fx.GraphModule) -> bool:
    """Return whether the graph being compiled is all of the call: it ends in no graph break, and follows none."""
    names = [frame.f_code.co_name for frame in callers()]
    is_first = names in (["compile_wrapper"], ["compile_wrapper", "_wrapped_call_impl", MODULE_CALL])
    return is_first and ending_break(captured) is None


def ending_break(captured: torch.fx.GraphModule) -> tuple[str, Stack] | None:
    """Return the message and the stack of the graph break that a captured graph ends in, if it does."""
    reason: Any = getattr(captured, "compile_subgraph_reason", None)
    return (reason.reason, reason.user_stack) if reason is not None and reason.graph_break else None


def around_calls(enter: Callable[[], Callable[[bool], None]]) -> bool:
    """Call `enter` now, and before each later call of the running compiled function. Return False if there is none.

    What `enter` returns is called as that call ends, and told whether it has returned.
    """
    scope = next((frame.f_locals for frame in callers()), {})
    if not isinstance(scope.get("cleanups"), list) or not hasattr(scope.get("self"), "enter_exit_hooks"):
        return False

    def hook() -> Callable[[], None]:
        leave = enter()
        return lambda: leave(getattr(sys.exc_info()[2], "tb_frame", None) is not sys._getframe(1))

    scope["self"].enter_exit_hooks.append(hook)
    scope["cleanups"].append(hook())
    return True


def traced_locals() -> Mapping[str, Any] | None:
    """Return the variables of the frame that Dynamo is compiling, if it is."""
    try:
        return InstructionTranslator.current_tx().f_locals
    except AttributeError:
        return None


def add_guard(holds: Callable[[Mapping[str, Any]], bool], text: str) -> None:
    """Have the frame that Dynamo is compiling serve only the calls for whose variables `holds` is true."""

    def create(builder: Any, guard: Guard) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds(L)"], [text], {"holds": holds})

    create.__name__ = text
    TracingContext.get().guards_context.dynamo_guards.add(Guard(GlobalStateSource(), create))


def latest_notes() -> tuple[int, Any]:
    """Return a mark for `breaks_since`."""
    return len(utils.graph_break_reasons), next(reversed(utils.get_compilation_metrics()), None)


def breaks_since(mark: tuple[int, Any]) -> list[tuple[str, Stack]]:
    """Return the message and the stack of each graph break since the mark, and of each frame that was given up."""
    metrics = utils.get_compilation_metrics()
    if not metrics or metrics[-1] is mark[1]:
        return []
    found: list[tuple[str, Stack]] = [(note.reason, note.user_stack) for note in utils.graph_break_reasons[mark[0] :]]
    for frame in itertools.takewhile(lambda frame: frame is not mark[1], reversed(metrics)):
        if frame.fail_reason and "Unsupported" in str(frame.fail_type):
            own = traceback.FrameSummary(frame.co_filename or "", frame.co_firstlineno, frame.co_name or "")
            inner = traceback.FrameSummary(frame.fail_user_frame_filename or "", frame.fail_user_frame_lineno, "")
            found.append((frame.fail_reason, [own, inner] if inner.filename else [own]))
    return found
