"""Where in the user's model a node came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import fx

from fxgraft.observer import Where

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?!\s*File ")(.*))?')
_TORCH = str(Path(torch.__file__).parent) + "/"
_MEMBER = re.compile(r"""\._(?:modules|parameters|buffers)\[['"]([^'"]*)['"]\]|\[['"]?(\w+)['"]?\]""")
_ROOT = re.compile(
    r"""(?:.*\.(?:cell_contents|__self__)\b|G\['__import_\w+'\]\.\w+|[LG]\[['"](\w+)['"]\])(?:\[\d+\])?(?:\._orig_mod\b)?"""
)
"""The variable that holds the outermost module. Our own frame reaches a function's variables through the function."""


def where(node: fx.Node) -> Where:
    frames = [(file, int(line), code) for file, line, code in _FRAME.findall(node.meta.get("stack_trace") or "")]
    stack = [entry[0] for entry in (node.meta.get("nn_module_stack") or {}).values()]
    # A global module that every layer calls, such as transformers' rotary embedding, is placed at its caller.
    own = [path for path in stack if not path.startswith("G[") or path.split("]")[0] == stack[0].split("]")[0]]
    return Where(member_path(own[-1]) if own else "", *innermost(frames))


def innermost(frames: Sequence[tuple[str, int, str]]) -> tuple[str, int, str]:
    """Return the file, line and code of the last frame of a stack that is not torch's own."""
    file, line, code = ([frame for frame in frames if not frame[0].startswith(_TORCH)] or frames or [("", 0, "")])[-1]
    return file, line, code.strip()


def module_paths(node: fx.Node) -> list[str]:
    """Return the path of each module whose call runs the node, outermost first."""
    return [below_root(source) for source, _ in (node.meta.get("nn_module_stack") or {}).values()]


def member_path(source: str) -> str:
    """Turn Dynamo's way to reach a module, such as `L['self']._modules['layers'][3]`, into `layers.3`."""
    root = _ROOT.match(source)
    return below_root(source) or ((root and root[1]) or "").removeprefix("self")


def below_root(source: str) -> str:
    """Return the like of `member_path` as `named_modules` has it, in which the outermost module has no name."""
    root = _ROOT.match(source)
    if root is None:
        return source
    return _MEMBER.sub(lambda member: f".{member[1] or member[2]}", source[root.end() :]).lstrip(".")
