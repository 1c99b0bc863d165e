"""The `torch.compile` backend: the stages in order."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxgraft._torch import aot, toolchain
from fxgraft.cache.store import Cache
from fxgraft.compilers.inductor import driver
from fxgraft.compilers.piece_compiler import Code, Compiler, PieceCompiler, link
from fxgraft.graph import OpSet, split_marks
from fxgraft.graph.effects import holds_collective, must_draw_outside_compiler
from fxgraft.graph.names import OpName
from fxgraft.lower.functional import lower
from fxgraft.lower.options import Lowering
from fxgraft.lower.regions import inline_regions
from fxgraft.lower.written_views import absolute_offset_readers
from fxgraft.observer import Observer, Role
from fxgraft.passes.in_place import put_writes_in_place
from fxgraft.passes.shared_heads import share_heads
from fxgraft.patterns.defaults import DefaultRule, default_rules
from fxgraft.pieces import share
from fxgraft.rewrite import Pass, name_passes, run_passes
from fxgraft.runtime.alias_guard import Apart
from fxgraft.runtime.collector import young_collections_only
from fxgraft.runtime.cuda_graphs import replayed
from fxgraft.runtime.sizes import checked, dynamic_size, specialise
from fxgraft.tune.autotuner import Tuner

if TYPE_CHECKING:
    from fxgraft.offload import Offload


class Backend:
    """A `torch.compile` backend. `docs/backend.md` describes the arguments."""

    __name__ = "fxgraft"

    def __init__(
        self,
        passes: Iterable[Pass] | None = None,
        *,
        compiler: str | Compiler = "inductor",
        split_at: Iterable[OpName] = (),
        lowering: Lowering | None = None,
        offload: Offload | None = None,
        tune: bool = True,
        sizes: Iterable[int] = (),
        cuda_graphs: bool = False,
        cache: bool | str | os.PathLike[str] = True,
        post_grad_passes: Iterable[Pass] = (),
        inductor_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.passes = name_passes(default_rules() if passes is None else passes)
        self.post_grad_passes = name_passes(post_grad_passes, taken=self.passes)
        self.compiler, self.tune, self.cache = compiler, tune, cache
        self.sizes, self.cuda_graphs = checked(sizes), cuda_graphs
        self.split_at = OpSet(split_at)
        self.lowering, self.offload = lowering or Lowering(), offload
        self.inductor_config = driver.settings(options=inductor_config)
        self.observer = Observer()
        self.lowers_layers_once = True
        self.waits_for_builds = True
        """If not, C++ may still be building on return, and the first call waits for it."""
        Cache.of(cache)
        if compiler not in ("inductor", "eager") and not callable(compiler):
            raise ValueError(
                f"The compiler is 'inductor', 'eager' or a function of (graph module, inputs), not {compiler!r}"
            )
        if self.post_grad_passes and compiler != "inductor":
            raise ValueError("post_grad_passes run inside Inductor, so they need compiler='inductor'")

    def replace(self, **changes: Any) -> Backend:
        """A copy with other values for some attributes, such as `observer`. Passes are held in dicts, by name."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"A Backend has no {', '.join(sorted(unknown))}")
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def __call__(
        self,
        graph_module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        config = self.inductor_config | driver.settings(mode, options)
        with young_collections_only():
            compiled = _Compile(self, config, self.observer.captured(graph_module)).run(graph_module, example_inputs)
        return Apart.of(graph_module.graph, example_inputs).guarding(compiled, otherwise=graph_module)

    def __deepcopy__(self, memo: dict[int, Any]) -> Backend:
        """A backend holds no state, and Dynamo would compile again for a copy."""
        return self

    def __repr__(self) -> str:
        return f"Backend({list(self.passes)}, compiler={self.compiler!r})"


class _Compile:
    """The way of one captured graph."""

    def __init__(self, backend: Backend, inductor_config: Mapping[str, Any], observer: Observer) -> None:
        self._backend, self._observer = backend, observer
        self._lowering = ExitStack()
        tuner = Tuner(observer, Cache.of(backend.cache)) if backend.tune and isinstance(backend.compiler, str) else None
        self._compile_piece = PieceCompiler(
            backend.compiler, tuner, backend.post_grad_passes, inductor_config, backend.cache is not False, observer
        )

    def run(self, captured: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        backend = self._backend
        if backend.compiler == "inductor":
            toolchain.prepare()
        if self._compile_piece.tuner is not None:
            self._compile_piece.tuner.prepare(inputs)
        with self._lowering:
            self._lowering.enter_context(self._observer.stage("lower"))
            captured = aot.working_copy(captured)
            inline_regions(captured)
            split_marks.mark(captured.graph.nodes, backend.split_at)
            dialect = backend.lowering.dialect()
            dialect = replace(dialect, whole=dialect.whole | backend.split_at.overloads)
            return lower(captured, inputs, dialect, self, backend.lowers_layers_once)

    def rewrite(self, module: fx.GraphModule, joint: bool) -> None:
        backend = self._backend
        self._lowering.close()
        split_marks.mark(module.graph.nodes, backend.split_at)
        self._observer.lowered(module, joint)
        passes = {
            name: each.for_delegates() if isinstance(each, DefaultRule) and backend.offload else each
            for name, each in backend.passes.items()
            if not (isinstance(each, DefaultRule) and backend.lowering.opens(each.op))
        }
        with self._observer.stage("rewrite"):
            run_passes(passes, module.graph, self._observer)
            backend.lowering.after_passes(module)
            if not joint and backend.offload is None and isinstance(backend.compiler, str):
                share_heads(module.graph)
            split_marks.mark(filter(holds_collective, module.graph.nodes))  # A compiler would not keep their order.
            split_marks.mark(module.graph.nodes, backend.split_at)

    def build(self, module: fx.GraphModule, role: Role, weights: Mapping[fx.Node, torch.Tensor]) -> aot.Run:
        backend, observer = self._backend, self._observer
        with observer.stage("rewrite"):
            rebuilt = set() if role == "backward" else aot.outputs_rebuilt_from_inputs()
            put_writes_in_place(module.graph, rebuilt, observer.copied)
        observer.final(module, role)
        if backend.offload is not None:
            with observer.stage("offload"):
                module = backend.offload.apply(module, weights, observer, role, backend.cache)
        with observer.stage("share"):
            split_marks.mark(filter(must_draw_outside_compiler, module.graph.nodes))
            split_marks.mark(absolute_offset_readers(module.graph))
            outer, pieces = share.cut_into_pieces(module, share=not backend.post_grad_passes)
        observer.shared(pieces, role)
        codes = self._compile_all(pieces)
        if backend.sizes and role != "backward":
            codes = specialise(pieces, codes, dynamic_size(outer.graph), backend.sizes, self._compile_all)
        if backend.waits_for_builds:
            self._compile_piece.finish()
        if backend.cuda_graphs:
            codes = replayed(pieces, codes)
        return observer.compiled(link(outer, pieces, codes, self._compile_piece.tuner), role)

    def _compile_all(self, pieces: Sequence[share.Piece]) -> list[Code]:
        self._compile_piece.time_kernels(pieces)
        if self._backend.post_grad_passes:
            return list(map(self._compile_piece, pieces))
        return share.compile_once(self._compile_piece, pieces, largest_first=self._backend.compiler == "inductor")


@functools.cache
def shared_default() -> Backend:
    return Backend()


def default_backend(graph_module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """What `torch.compile(backend="fxgraft")` runs."""
    return shared_default()(graph_module, example_inputs, **options)
