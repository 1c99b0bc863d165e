"""`Offload`: the steps of offloading in order."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from torch import fx

from fxgraft.cache.store import Cache, CacheOption
from fxgraft.graph import OpSet, effects, op_name
from fxgraft.graph.names import OpName
from fxgraft.graph.source import where
from fxgraft.observer import Block, Delegate, Observer, Reason, Role
from fxgraft.offload.build import Builder
from fxgraft.offload.extract import Cutout, cut_out
from fxgraft.offload.link import link
from fxgraft.offload.planner import Planner, Refusals

log = logging.getLogger(__name__)


class OffloadError(RuntimeError):
    """`require_full=True` cannot be met."""


class Offload:
    """Runs what delegates support on them. `docs/offload.md` describes the arguments."""

    def __init__(
        self,
        delegate: Delegate | Sequence[Delegate],
        min_block_size: int = 3,
        keep_in_torch: Iterable[OpName] = (),
        strategy: Literal["fast", "global"] = "fast",
        require_full: bool = False,
    ) -> None:
        self.delegates = tuple(delegate) if isinstance(delegate, (list, tuple)) else (delegate,)
        self.min_block_size, self.keep_in_torch = min_block_size, OpSet(keep_in_torch)
        self.strategy, self.require_full = strategy, require_full
        if not self.delegates:
            raise ValueError("Offload needs at least one delegate")
        for each in self.delegates:
            _check_delegate(each)
        if strategy not in ("fast", "global"):
            raise ValueError(f"The strategy is 'fast' or 'global', not {strategy!r}")
        if not isinstance(min_block_size, int) or min_block_size < 0:
            raise ValueError(f"min_block_size is a number of compute ops, not {min_block_size!r}")

    def plan(self, graph_module: fx.GraphModule) -> list[Block]:
        """The blocks, in the order in which they would run. It compiles nothing and leaves the graph as it is."""
        if not isinstance(graph_module, fx.GraphModule):
            raise TypeError(f"plan takes a torch.fx.GraphModule, not a {type(graph_module).__name__}")
        return [each.block for each in self._cutouts(Planner(graph_module, self), {}, self.require_full)]

    def apply(
        self, module: fx.GraphModule, weights: Collection[fx.Node], observer: Observer, role: Role, cache: CacheOption
    ) -> fx.GraphModule:
        """The final graph with a call to compiled code in the place of each delegate's block."""
        planner, full = Planner(module, self), self.require_full and role != "backward"
        build = Builder(_unchanging(module, planner.module, weights) if role == "inference" else (), Cache.of(cache))
        failures: Refusals = {}
        while True:
            cutouts = self._cutouts(planner, failures, full)
            built = {i: build(each) for i, each in enumerate(cutouts) if each.step.owner is not None}
            codes = {i: each for i, each in built.items() if not isinstance(each, Exception)}
            if len(codes) == len(built):
                observer.offloaded([each.block for each in cutouts], role)
                return link(planner, cutouts, codes)
            for position, error in built.items():
                if isinstance(error, Exception):
                    failures |= _failure(cutouts[position], error, full)

    def _cutouts(self, planner: Planner, failures: Refusals, full: bool) -> list[Cutout]:
        plan = planner.plan(failures, 0 if self.require_full else self.min_block_size)
        left = [node for step in plan.steps if full and step.owner is None for node in step.nodes]
        if unsupported := list(filter(planner.breaks_full, left)):
            raise OffloadError(
                "require_full=True, but these ops would stay in PyTorch:\n"
                + _listing(unsupported, [planner.why_left(node, plan.refusals) for node in unsupported])
            )
        return cut_out(planner, plan, failures)

    def __repr__(self) -> str:
        return (
            f"Offload({list(self.delegates)}, min_block_size={self.min_block_size}, "
            f"keep_in_torch={list(self.keep_in_torch.names)}, strategy={self.strategy!r}, "
            f"require_full={self.require_full})"
        )


def _check_delegate(delegate: object) -> None:
    if isinstance(delegate, type):
        raise TypeError(f"A delegate is an instance: write {delegate.__name__}()")
    for method in ("supports", "compile"):
        if not callable(getattr(delegate, method, None)):
            raise TypeError(f"A delegate needs the methods supports and compile, and {delegate!r} has no {method}")


def _unchanging(module: fx.GraphModule, copy: fx.GraphModule, weights: Collection[fx.Node]) -> set[fx.Node]:
    """The copy's inputs that are weights and that the graph does not write."""
    pairs = zip(*(each.graph.find_nodes(op="placeholder") for each in (module, copy)), strict=True)
    return {copied for node, copied in pairs if node in weights} - effects.written_roots(copy.graph)


def _failure(cutout: Cutout, error: Exception, full: bool) -> Refusals:
    owner, nodes = cutout.step.owner, cutout.step.nodes
    assert owner is not None
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    if full:
        block = f"the block that begins with {op_name(nodes[0])} at {where(nodes[0])}"
        raise OffloadError(f"require_full=True, but {owner.name} failed to compile {block}: {cause}") from error
    log.warning("%s failed to compile a block of %d ops, which falls back: %s", owner.name, cutout.block.ops, cause)
    return {(node, owner): f"{owner.name} failed to compile its block ({cause})" for node in nodes}


def _listing(nodes: Sequence[fx.Node], whys: Sequence[str]) -> str:
    """One entry for each op and line of source."""
    entries: dict[tuple[object, ...], list[Reason]] = {}
    for node, why in zip(nodes, whys, strict=True):
        reason = Reason(op_name(node), why, where(node))
        entries.setdefault((reason.op, why, reason.where.file, reason.where.line), []).append(reason)
    return "\n".join(
        f"  {first}" + (f" (and {len(more)} more there)" if more else "") + f"\n      {first.where.code}".rstrip()
        for first, *more in entries.values()
    )
