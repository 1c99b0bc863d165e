"""Where in the user's model a node came from."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from torch import fx

from fxgraft.observer import Where

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?!\s*File ")(.*))?')
_TORCH = str(Path(torch.__file__).parent) + "/"
_MEMBER = re.compile(r"""\._(?:modules|parameters|buffers)\[['"]([^'"]*)['"]\]|\[['"]?(\w+)['"]?\]""")


def where(node: fx.Node) -> Where:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line, code = ([frame for frame in frames if not frame[0].startswith(_TORCH)] or frames or [("", 0, "")])[-1]
    stack = [entry[0] for entry in (node.meta.get("nn_module_stack") or {}).values()]
    # A global module that every layer calls, such as transformers' rotary embedding, is placed at its caller.
    own = [path for path in stack if not path.startswith("G[") or path.split("]")[0] == stack[0].split("]")[0]]
    return Where(member_path(own[-1]) if own else "", file, int(line), code.strip())


def member_path(source: str) -> str:
    """Turn Dynamo's way to reach a module, such as `L['self']._modules['layers'][3]`, into `layers.3`."""
    match = re.fullmatch(r"[LG]\[['\"](\w+)['\"]\](\[\d+\])?(.*)", source)
    if not match:
        return source
    path = _MEMBER.sub(lambda member: f".{member[1] or member[2]}", match[3]).lstrip(".")
    return path or match[1].removeprefix("self")
