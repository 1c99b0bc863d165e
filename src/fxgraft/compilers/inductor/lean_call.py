"""Taking needless Python out of the function that Inductor writes to call a piece's kernels.

With one token, that function is a tenth of a model's time, as each matmul pushes it out of the CPU's cache.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from fxgraft.kernels import native

_OWN_OP = rf"torch\.ops\.((?:{'|'.join(native.NAMESPACES)})\.\w+\.default)"
_RUNNER = re.compile(r"(?ms)^class Runner:.*?^call = runner\.call$")
_OWN_ASSERT = re.compile(rf"(?m)^ +assert_size_stride\(.*, '{_OWN_OP}'\)\n")
"""Our kernels' results always have their fakes' strides."""
_INPUT_ASSERT = re.compile(r"(?m)^ +assert_size_stride\(arg\d+_\d+, .*\n")
_OWN_CALL = re.compile(rf"(?m)^( +\w+ = ){_OWN_OP}\(")


def lean_call(scope: dict[str, Any], source: str, trusts_inputs: bool) -> Callable[..., Any]:
    """Return the module's `call` without the asserts that cannot fail, and with our ops looked up once."""

    def bound(call: re.Match[str]) -> str:
        scope[name := call[2].replace(".", "_")] = operator.attrgetter(call[2])(torch.ops)._op
        return f"{call[1]}{name}("

    if (runner := _RUNNER.search(source)) is not None:
        text = _OWN_CALL.sub(bound, _OWN_ASSERT.sub("", runner[0]))
        exec(compile(_INPUT_ASSERT.sub("", text) if trusts_inputs else text, "<piece>", "exec"), scope)
    return scope["call"]
