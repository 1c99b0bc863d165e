"""`Offload`: the steps of offloading in order."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from torch import fx

from fxgraft.cache.store import Cache, CacheOption
from fxgraft.graph import OpSet, effects, op_name
from fxgraft.graph.meta import FELL_BACK
from fxgraft.graph.names import OpName
from fxgraft.graph.source import where
from fxgraft.observer import Block, Delegate, Observer, Reason, Role
from fxgraft.offload.build import BlockCode, BlockCompiler
from fxgraft.offload.extract import Cutout, cut_out
from fxgraft.offload.link import link
from fxgraft.offload.packed import at_site
from fxgraft.offload.planner import Planner, Rejections

log = logging.getLogger(__name__)


class OffloadError(RuntimeError):
    """This is raised when `require_full=True` cannot be met."""


class Offload:
    """An `Offload` runs what delegates support on them, and leaves the rest to the backend's compiler.

    Args:
        delegate: An object with `supports(node)` and `compile(graph_module, example_inputs)`, or a list by priority.
        min_block_size: A block with fewer compute ops goes to the next delegate, or stays in PyTorch.
        keep_in_torch: Ops that no delegate gets. A name follows its op through lowering: `F.linear` keeps its `addmm`.
        strategy: "fast" follows the graph's order. "global" reorders calls, for the most ops in the fewest blocks.
        require_full: Whether to offload blocks of any size, and raise `OffloadError` if an op would stay in PyTorch.

    >>> class Elementwise:
    ...     def supports(self, node):
    ...         return torch.Tag.pointwise in getattr(node.target, "tags", ())
    ...     def compile(self, graph_module, example_inputs):
    ...         return graph_module.forward
    >>> backend = fg.Backend(compiler="eager", offload=fg.Offload(Elementwise(), min_block_size=1))
    >>> torch.compile(lambda x: x.exp().sum(), backend=backend)(torch.zeros(3))
    tensor(3.)
    """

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
        for candidate in self.delegates:
            _check_delegate(candidate)
        if strategy not in ("fast", "global"):
            raise ValueError(f"The strategy is 'fast' or 'global', not {strategy!r}")
        if not isinstance(min_block_size, int) or min_block_size < 0:
            raise ValueError(f"min_block_size is a number of compute ops, not {min_block_size!r}")

    def plan(self, graph_module: fx.GraphModule) -> list[Block]:
        """Return the blocks in the order in which they would run. This compiles nothing and edits nothing."""
        if not isinstance(graph_module, fx.GraphModule):
            raise TypeError(f"plan takes a torch.fx.GraphModule, not a {type(graph_module).__name__}")
        planner = Planner(graph_module, self.delegates, self.keep_in_torch)
        return [cutout.block for cutout in self._cutouts(planner, {}, self.require_full)]

    def apply(
        self, module: fx.GraphModule, weights: Collection[fx.Node], observer: Observer, role: Role, cache: CacheOption
    ) -> fx.GraphModule:
        """Return the final graph with a call to compiled code in the place of each delegate's block."""
        planner, full = Planner(module, self.delegates, self.keep_in_torch), self.require_full and role != "backward"
        weights = _unchanging(module, planner.module, weights) if role == "inference" else ()
        build = BlockCompiler(weights, Cache.of(cache))
        failures: Rejections = {}
        while True:
            cutouts = self._cutouts(planner, failures, full)
            built = {i: build(cutout) for i, cutout in enumerate(cutouts) if cutout.step.owner is not None}
            codes = {i: at_site(code, cutouts[i].inputs) for i, code in built.items() if isinstance(code, BlockCode)}
            if len(codes) == len(built):
                observer.offloaded([cutout.block for cutout in cutouts], role)
                linked = link(planner, cutouts, codes)
                linked.meta[FELL_BACK] = next(iter(failures.values()), None)
                return linked
            for position, error in built.items():
                if isinstance(error, Exception):
                    failures |= _failure(cutouts[position], error, full)

    def _cutouts(self, planner: Planner, failures: Rejections, full: bool) -> list[Cutout]:
        plan = planner.plan(self.strategy, failures, 0 if self.require_full else self.min_block_size)
        cutouts = cut_out(planner, plan, failures)
        left = [cutout for cutout in cutouts if full and cutout.step.owner is None]
        causes = [pair for cutout in left for pair in zip(cutout.step.nodes, cutout.block.causes, strict=True)]
        if unsupported := [cause for node, cause in causes if planner.breaks_full(node)]:
            raise OffloadError(f"require_full=True, but these ops would stay in PyTorch:\n{_listing(unsupported)}")
        return cutouts

    def __repr__(self) -> str:
        return (
            f"Offload({list(self.delegates)}, min_block_size={self.min_block_size}, "
            f"keep_in_torch={list(self.keep_in_torch.names)}, strategy={self.strategy!r}, "
            f"require_full={self.require_full})"
        )


def coverage(blocks: Sequence[Block]) -> float:
    """Return the share of compute ops that run on a delegate, or 0 if there are none."""
    return sum(block.ops for block in blocks if block.delegate is not None) / max(sum(block.ops for block in blocks), 1)


def _check_delegate(delegate: object) -> None:
    if isinstance(delegate, type):
        raise TypeError(f"A delegate is an instance: write {delegate.__name__}()")
    for method in ("supports", "compile"):
        if not callable(getattr(delegate, method, None)):
            raise TypeError(f"A delegate needs the methods supports and compile, and {delegate!r} has no {method}")


def _unchanging(module: fx.GraphModule, copy: fx.GraphModule, weights: Collection[fx.Node]) -> set[fx.Node]:
    """Return the copy's inputs that are weights and that the graph does not mutate."""
    pairs = zip(*(side.graph.find_nodes(op="placeholder") for side in (module, copy)), strict=True)
    return {copied for node, copied in pairs if node in weights} - effects.written_roots(copy.graph)


def _failure(cutout: Cutout, error: Exception, full: bool) -> Rejections:
    owner, nodes = cutout.step.owner, cutout.step.nodes
    assert owner is not None
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    if full:
        block = f"the block that begins with {op_name(nodes[0])} at {where(nodes[0])}"
        raise OffloadError(f"require_full=True, but {owner.name} failed to compile {block}: {cause}") from error
    log.warning("%s failed to compile a block of %d ops, which falls back: %s", owner.name, cutout.block.ops, cause)
    return {(node, owner): f"{owner.name} failed to compile its block ({cause})" for node in nodes}


def _listing(reasons: Iterable[Reason]) -> str:
    """Return a list of the reasons, with one entry for each op and line of source."""
    entries: dict[tuple[object, ...], list[Reason]] = {}
    for reason in reasons:
        entries.setdefault((reason.op, reason.why, reason.where.file, reason.where.line), []).append(reason)
    return "\n".join(
        f"  {first}" + (f" (and {len(more)} more there)" if more else "") + f"\n      {first.where.code}".rstrip()
        for first, *more in entries.values()
    )
