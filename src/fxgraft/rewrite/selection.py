"""`Rule(only=, skip=)`: choosing sites by the paths of the modules that run them.

A captured graph names modules from the variables of its own frame. After a graph break that frame is a layer's, and
Dynamo uses its code for every equal layer. So the paths are completed from the modules that are running, and a guard
holds the code to the layers for which the globs choose the same.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import fx, nn

from fxgraft._torch import compiled_calls
from fxgraft.graph.source import below_root, module_paths
from fxgraft.graph.subgraphs import all_nodes

_VARIABLE = re.compile(r"L\['(\w+)'\]")
_names: weakref.WeakKeyDictionary[nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Selection:
    """A selection holds a rule's globs. With `only` as None, every module is chosen."""

    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    root: str = ""
    """The path of the module that is compiled, if that is a part of the model which the globs are written for."""

    @staticmethod
    def of(only: Iterable[str] | None, skip: Iterable[str] | None) -> Selection:
        return Selection(None if only is None else _globs("only", only), _globs("skip", skip or ()))

    def __bool__(self) -> bool:
        return self.only is not None or bool(self.skip)

    def objection(self, result: fx.Node, ops: Iterable[fx.Node]) -> str | None:
        """Say why a site is left out: one of its ops runs in a skipped module, or its result is in no chosen one."""
        if self.skip and (glob := self._first_match(self.skip, {path for node in ops for path in module_paths(node)})):
            return f"its module is skipped by skip={glob!r}"
        if self.only is not None and not self._first_match(self.only, module_paths(result)):
            return f"its module is not among only={list(self.only)}"
        return None

    def verdict(self, paths: Sequence[str]) -> tuple[bool, bool]:
        return self._first_match(self.skip, paths) is None, self._first_match(self.only or (), paths) is None

    def _first_match(self, globs: Sequence[str], paths: Collection[str]) -> str | None:
        whole = [self.root, *(f"{self.root}.{path}" for path in paths if path)] if self.root else paths
        return next((glob for glob in globs if any(names(glob, path) for path in whole)), None)


def _globs(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    globs = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(isinstance(glob, str) and glob for glob in globs):
        raise TypeError(f"{argument} must be a list of globs over module paths, such as ['*.mlp.*'], not {given!r}")
    return globs


@functools.lru_cache(maxsize=2**14)
def names(glob: str, path: str) -> bool:
    """Return whether a glob names the module at `path`, or one that it is in. It may leave out the outer modules."""
    parts = path.split(".")
    starts = [at for at, part in enumerate(parts) if at == 0 or not part.isdigit()]
    runs = (".".join(parts[start:end]) for start in starts for end in range(start + 1, len(parts) + 1))
    return any(fnmatchcase(text, glob) for run in runs for text in (run, f".{run}", f"{run}.", f".{run}."))


def complete_paths(captured: fx.Graph, selections: Sequence[Selection]) -> None:
    """Make the module paths of the graph that Dynamo is compiling begin at the compiled model, and guard on them."""
    variables = compiled_calls.traced_locals()
    if not selections or variables is None or not _running_modules():
        return
    nodes = all_nodes(captured)
    stacks = list(dict.fromkeys(map(_sources, nodes)))
    roots = sorted({found[1] for stack in stacks for source in stack if (found := _VARIABLE.match(source))})

    def places(frame: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the path of the running module, and that of each variable which the graph calls modules through."""
        running = _running_modules()
        modules = next(reversed(running), None), *map(frame.get, roots)
        return tuple(_path_of(module, running) for module in modules)

    def completed(stack: Sequence[str], at: Sequence[str]) -> list[str]:
        prefixes = dict(zip(roots, at[1:], strict=True))
        outer = [prefixes[variable[1]] if (variable := _VARIABLE.match(source)) else "" for source in stack]
        return [at[0], *(".".join(filter(None, pair)) for pair in zip(outer, map(below_root, stack), strict=True))]

    @functools.cache
    def verdicts(at: Sequence[str]) -> list[Any]:
        return [selection.verdict(completed(stack, at)) for stack in stacks for selection in selections]

    now = places(variables)
    compiled_calls.add_guard(lambda frame: verdicts(places(frame)) == verdicts(now), "only= and skip= choose the same")
    for node in nodes if any(now) else ():
        kinds = [nn.Module, *(kind for _, kind in (node.meta.get("nn_module_stack") or {}).values())]
        paths = zip(completed(_sources(node), now), kinds, strict=True)
        node.meta["nn_module_stack"] = {path: (f"L['self'].{path}", kind) for path, kind in paths if path}


def _sources(node: fx.Node) -> tuple[str, ...]:
    return tuple(source for source, _ in (node.meta.get("nn_module_stack") or {}).values())


def _running_modules() -> list[nn.Module]:
    """Return the modules whose methods are running within the compiled call, outermost first."""
    frames = [frame for frame in compiled_calls.callers() if frame.f_code.co_argcount]
    firsts = (frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in frames)
    return [first for first in firsts if isinstance(first, nn.Module)]


def _path_of(module: Any, running: Sequence[nn.Module]) -> str:
    for root in running if isinstance(module, nn.Module) else ():
        path = _names.get(root, {}).get(id(module))
        if path is None or _submodule(root, path) is not module:
            _names[root] = {id(member): name for name, member in root.named_modules()}
        if (path := _names[root].get(id(module))) is not None:
            return path
    return ""


def _submodule(root: nn.Module, path: str) -> nn.Module | None:
    try:
        return root.get_submodule(path)
    except AttributeError:
        return None
