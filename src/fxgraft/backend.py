"""The `torch.compile` backend: the stages in order."""

from __future__ import annotations

import copy
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fxgraft._torch import aot, compiled_calls, fakes
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.cache.store import Cache
from fxgraft.compilers import compiler_for
from fxgraft.compilers.function import CompileFunction
from fxgraft.compilers.inductor import config
from fxgraft.compilers.protocol import Compiler, Settings
from fxgraft.graph import OpSet, edit, split_marks
from fxgraft.graph.effects import holds_collective, must_draw_outside_compiler
from fxgraft.graph.listing import Listing, input_names
from fxgraft.graph.meta import FELL_BACK
from fxgraft.graph.names import OpName
from fxgraft.graph.values import value_of
from fxgraft.kernels import native
from fxgraft.kernels.fastest import Fastest
from fxgraft.lower.functional import inline_regions, lower
from fxgraft.lower.options import Lowering
from fxgraft.lower.written_views import absolute_offset_readers
from fxgraft.observer import Code, Observer, Piece, Role, Run
from fxgraft.offload import Offload
from fxgraft.offload.options import OffloadError
from fxgraft.passes.built_in import functional_passes, mutating_passes, run_built_in
from fxgraft.passes.hoist import Hoisted, hoist_preparations
from fxgraft.patterns.defaults import DefaultRule, default_rules
from fxgraft.pieces import share
from fxgraft.rewrite import Pass, Rule, name_passes, name_post_grad_passes, run_passes
from fxgraft.rewrite.before_autograd import graft_before_autograd
from fxgraft.rewrite.selection import complete_paths
from fxgraft.runtime import donation
from fxgraft.runtime.alias_guard import InputAliasGuard
from fxgraft.runtime.collector import run_compile
from fxgraft.runtime.convention import Convention
from fxgraft.runtime.cuda_graphs import kind_for, with_cuda_graphs
from fxgraft.runtime.graph_breaks import ending_of, log_break
from fxgraft.runtime.program import Program
from fxgraft.runtime.required import Outcome, Tally
from fxgraft.runtime.sizes import RunBySize, checked, dynamic_size, graphs_by_size, specialise
from fxgraft.runtime.training import BackwardConvention
from fxgraft.tune import allowance
from fxgraft.tune.allowance import Allowance
from fxgraft.tune.autotuner import Autotuner, start_kernels
from fxgraft.tune.pieces import tune_graph, tune_pieces

progress = logging.getLogger("fxgraft.progress")
"""Gets a line at each step of a compile."""


class Backend:
    """Compiles graphs for `torch.compile` or `fg.compile`.

    Args:
        passes: Rules and passes. None is `fg.default_rules()`.
        compiler: "inductor", "eager", or a function of `(graph_module, example_inputs)` that returns a callable.
        split_at: Ops that stay outside the compiled pieces.
        lowering: An `fg.Lowering`, which says which ops are decomposed.
        offload: An `fg.Offload`, which runs what another runtime supports on it.
        tune: Whether kernels are picked by measurement; or a list of `fg.Fastest`, to pick among besides our own.
        prepare: How many bytes kernel choice may spend on prepared weights. True is a quarter of the free memory.
        sizes: Values of the dynamic size that get an extra compile.
        cuda_graphs: Whether pieces on a GPU are replayed as CUDA graphs.
        cache: A folder, True for the default one, or False.
        post_grad_passes: Passes that run inside Inductor, after its own.
        inductor_config: Inductor's settings, for this backend alone.

    Example:
        >>> fast = torch.compile(torch.nn.GELU(), backend=fg.Backend(compiler="eager"))
        >>> y = fast(torch.randn(4))
    """

    __name__ = "fxgraft"

    def __init__(
        self,
        passes: Iterable[Pass] | None = None,
        *,
        compiler: str | CompileFunction = "inductor",
        split_at: Iterable[OpName] = (),
        lowering: Lowering | None = None,
        offload: Offload | None = None,
        tune: bool | Iterable[Fastest] = True,
        prepare: bool | int = True,
        sizes: Iterable[int] = (),
        cuda_graphs: bool = False,
        cache: bool | str | os.PathLike[str] = True,
        post_grad_passes: Iterable[Pass] = (),
        inductor_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.passes = name_passes(default_rules() if passes is None else passes)
        self.post_grad_passes = name_post_grad_passes(post_grad_passes, taken=self.passes)
        self.compiler, self.cache, self.prepare = compiler, cache, allowance.checked(prepare)
        self.tune = tuple(tune) if isinstance(tune, Iterable) else bool(tune)
        if isinstance(self.tune, tuple) and not all(isinstance(offer, Fastest) for offer in self.tune):
            raise TypeError(f"tune must be True, False or a list of fg.Fastest, not {tune!r}")
        self.sizes, self.cuda_graphs = checked(sizes), cuda_graphs
        self.split_at = OpSet(split_at)
        self.lowering, self.offload = lowering or Lowering(), offload
        self.inductor_config = config.settings(options=inductor_config)
        self.observer, self.spending = Observer(), allowance.Spending()
        self.lowers_layers_once = True
        Cache.of(cache)
        if not self.piece_compiler.runs_post_grad_passes and self.post_grad_passes:
            raise ValueError("post_grad_passes run inside Inductor, so they need compiler='inductor'")

    @property
    def piece_compiler(self) -> Compiler:
        return compiler_for(self.compiler)

    @property
    def tunes(self) -> bool:
        """Return whether kernels are chosen by measurement."""
        return self.tune is not False and self.piece_compiler.is_built_in

    @property
    def rules(self) -> dict[str, Rule]:
        """Return the passes that are rules, by name, with those that run inside Inductor."""
        return {name: rule for name, rule in (self.passes | self.post_grad_passes).items() if isinstance(rule, Rule)}

    @property
    def required(self) -> list[str]:
        """Return the names of the rules without which no call may run."""
        return [name for name, rule in self.rules.items() if rule.required]

    def for_part(self, path: str) -> Backend:
        """Return the backend for the submodule at `path`, which is compiled apart."""
        rules = {name: rule.for_part(path) for name, rule in self.rules.items() if rule.selection}
        return self.replace(passes=self.passes | rules) if rules else self

    def replace(self, **changes: Any) -> Backend:
        """Return a copy with other values for some attributes, such as `observer`. Passes are in dicts, by name."""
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
        backend = self.replace(inductor_config=self.inductor_config | config.settings(mode, options))
        if type(self.observer) is Observer:
            log_break(graph_module)
        return backend.compile_graph(graph_module, example_inputs).call

    def start_builds(self, weights: Iterable[object]) -> None:
        """Begin, in the background, the work that needs no graph."""
        self.piece_compiler.start()
        if self.tunes:
            start_kernels(weights, Cache.of(self.cache))

    def compile_graph(self, captured: fx.GraphModule, inputs: Sequence[Any], to_store: bool = False) -> Compiled:
        """Take a captured graph through the stages. If it is `to_store`, its C++ may still be building on return."""
        return run_compile(_Stages(self, self.observer.captured(captured), to_store).run, captured, inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Backend:
        """Return the backend itself: it holds no state, and Dynamo would compile again for a copy."""
        return self

    def __repr__(self) -> str:
        return f"Backend({list(self.passes)}, compiler={self.compiler!r})"


@dataclass(frozen=True)
class Compiled:
    """Holds what runs in a captured graph's place, and the `Program` of its inference or forward graph."""

    call: Callable[..., Any]
    program: Program | None
    not_storable: str | None


class _Stages:
    """Runs the stages of one graph. AOTAutograd calls `rewrite` and `build` back, for a backward graph later."""

    def __init__(self, backend: Backend, observer: Observer, to_store: bool) -> None:
        self._backend, self._observer, self._to_store = backend, observer, to_store
        self._compiler = backend.piece_compiler
        offers = backend.tune if isinstance(backend.tune, tuple) else ()
        self._autotuner = Autotuner(Cache.of(backend.cache), observer, offers) if backend.tunes else None
        self._settings = Settings(
            observer, self._autotuner, backend.post_grad_passes, backend.inductor_config, backend.cache is not False
        )
        self._lowering = ExitStack()
        self._program: Program | None = None
        self._not_storable: str | None = None
        self._required: Outcome | None = None
        self._saved_alone: set[str] = set()

    def run(self, captured: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        backend, self._inputs = self._backend, input_names(captured.graph)
        self._compiler.check(self._settings)
        self._compiler.start()
        native.keep_in(Cache.of(backend.cache))
        if backend.required:
            self._observer = tally = Tally(backend.required, self._observer)  # type: ignore[assignment]
            self._required = Outcome(tally.misses, compiled_calls.is_whole_call(captured), ending_of(captured))
        if self._autotuner is not None:
            self._autotuner.start(inputs)
        with self._lowering:
            self._lowering.enter_context(self._observer.stage("lower"))
            module = edit.working_copy(captured)
            inline_regions(module)
            complete_paths(module.graph, [rule.selection for rule in backend.rules.values() if rule.selection])
            split_marks.mark(module.graph.nodes, backend.split_at)
            dialect = backend.lowering.dialect()
            dialect = replace(dialect, preserved_ops=dialect.preserved_ops | backend.split_at.overloads)
            self._early_sites = graft_before_autograd(module, inputs, backend.passes, dialect)
            call = lower(module, inputs, dialect, self, backend.lowers_layers_once)
        alias_guard = InputAliasGuard.of(captured.graph, inputs)
        if self._program is not None:
            self._program.alias_guard = alias_guard
        return Compiled(alias_guard.guarding(call, otherwise=captured), self._program, self._not_storable)

    def rewrite(self, module: fx.GraphModule, joint: bool) -> None:
        """Run the user's passes, and then ours, on the functional graph."""
        backend, observer = self._backend, self._observer
        self._lowering.close()
        split_marks.mark(module.graph.nodes, backend.split_at)
        observer.lowered(module, joint)
        while self._early_sites:
            observer.fired(*self._early_sites.pop(0))
        passes = {
            name: rule.for_delegates() if isinstance(rule, DefaultRule) and backend.offload else rule
            for name, rule in backend.passes.items()
            if not (isinstance(rule, DefaultRule) and backend.lowering.opens(rule.op))
        }
        shares_heads = not joint and backend.offload is None and self._compiler.is_built_in
        with observer.stage("rewrite"):
            run_passes(passes, module.graph, observer)
            run_built_in(functional_passes(backend.lowering, shares_heads), module, observer)
            split_marks.mark(filter(holds_collective, module.graph.nodes))  # A compiler would not keep their order.
            split_marks.mark(module.graph.nodes, backend.split_at)
            if joint and self._compiler.overwrites_donated and backend.offload is None:
                donation.name_candidates(module.graph)

    def build(self, module: fx.GraphModule, role: Role, weights: Mapping[fx.Node, torch.Tensor]) -> Run:
        """Put writes back in place, offload, cut into pieces, compile those, and link them."""
        backend, observer = self._backend, self._observer
        with observer.stage("rewrite"):
            rebuilt = set() if role == "backward" else aot.outputs_rebuilt_from_inputs()
            adds_rows = role == "backward" and backend.offload is None and self._compiler.is_built_in
            run_built_in(mutating_passes(rebuilt, observer, adds_rows), module, observer)
        if role == "forward":
            self._saved_alone = donation.saved_alone(module.graph)
        observer.final(module, role)
        convention: Any = self._convention(module, role) if self._to_store else None
        listing = Listing(module, self._inputs) if convention and role == "inference" else None
        by_size = backend.offload is not None and backend.sizes and role != "backward"
        link = self._link_by_size if by_size else self._link
        program = link(module, role, weights, hoist_preparations(module))
        if self._program is None:
            self._program, program.convention = program, convention
            program.digest, program.is_forward = (
                listing.digest if listing and listing.is_static else None,
                role == "forward",
            )
        elif self._to_store:
            self._program.add_backward(self._not_storable or (program, convention))
        return observer.compiled(program, role)

    def _link_by_size(
        self, module: fx.GraphModule, role: Role, weights: Mapping[fx.Node, torch.Tensor], hoisted: list[Hoisted]
    ) -> Program:
        """Offload the whole graph again for each of `sizes`. The observer sees the version that this call runs."""
        position, graphs = graphs_by_size(module, self._backend.sizes)
        inputs, observer = module.graph.find_nodes(op="placeholder"), self._observer
        if not graphs:
            return self._link(module, role, weights, hoisted)
        watched, programs = graphs.get(fakes.hint(value_of(inputs[position])), module), {}

        def link(graph: fx.GraphModule) -> Program:
            self._observer = observer if graph is watched else Observer()
            pairs = zip(inputs, graph.graph.find_nodes(op="placeholder"), strict=True)
            own = {copy: weights[node] for node, copy in pairs if node in weights}
            return self._link(graph, role, own, list(hoisted), may_prepare=False)

        try:
            programs = {size: link(graph) for size, graph in graphs.items()}
            general: Run | str = (program := link(module)).outer
        except OffloadError as error:
            if not programs or watched is module:
                raise
            program, general = next(iter(programs.values())), str(error)
        finally:
            self._observer = observer
        return replace(program, outer=RunBySize(position, general, {size: own.outer for size, own in programs.items()}))

    def _link(
        self,
        module: fx.GraphModule,
        role: Role,
        weights: Mapping[fx.Node, torch.Tensor],
        hoisted: list[Hoisted],
        may_prepare: bool = True,
    ) -> Program:
        backend, observer = self._backend, self._observer
        budget = may_prepare and role == "inference" and backend.tunes and backend.prepare
        allowed = Allowance.of(budget, backend.spending, module.graph, weights)
        if backend.offload is not None:
            with observer.stage("offload"):
                module = backend.offload.apply(module, weights, observer, role, backend.cache)
            self._not_storable = self._not_storable or module.meta[FELL_BACK]
        autotuner = None if self._compiler.has_later_passes(self._settings) else self._autotuner
        if autotuner is not None:
            progress.info("choosing kernels")
            self._compiler.load()
            with observer.stage("tune"):
                hoisted += tune_graph(module, autotuner, allowed)
        with observer.stage("share"):
            split_marks.mark(filter(must_draw_outside_compiler, module.graph.nodes))
            split_marks.mark(absolute_offset_readers(module.graph))
            outer, pieces = share.cut_into_pieces(module, share=not backend.post_grad_passes)
        observer.shared(pieces, role)
        if autotuner is not None:
            with observer.stage("tune"):  # Before any is compiled, as a C++ build beside the trials would spoil them.
                pieces, more = tune_pieces(outer.graph, pieces, autotuner, allowed)
                hoisted += more
        kind = kind_for(backend.cuda_graphs, backend.inductor_config)
        if role == "backward" and kind is None:
            pieces = donation.donate(outer.graph, pieces, self._saved_alone)
        self._settings = replace(self._settings, trusts_inputs=role == "inference" and share.runs_only(pieces))
        codes = self._compile(pieces)
        if backend.sizes and role != "backward" and backend.offload is None:
            codes = specialise(pieces, codes, dynamic_size(outer.graph), backend.sizes, self._compile)
        if self._autotuner is not None:
            self._autotuner.choose_at_first_call(outer.graph)
        program = replace(Program.link(outer, pieces, codes, hoisted), autotuner=self._autotuner)
        backend.spending.add(program.prepared)
        program.outer = with_cuda_graphs(program.outer, outer, pieces, kind, role)
        program.required = None if role == "backward" else self._required
        return program

    def _convention(self, module: fx.GraphModule, role: Role) -> Any:
        """Return how a warm start calls the final graph, or note why it cannot."""
        try:
            if role != "backward":
                return Convention.of(module, len(self._inputs))
            forward = self._program and self._program.convention
            return forward and BackwardConvention.of(module, forward.wrapping)
        except Unkeyable as error:
            self._not_storable = str(error)
            return None

    def _compile(self, pieces: Sequence[Piece]) -> list[Code]:
        observer = self._observer

        def compile_piece(piece: Piece) -> Code:
            observer.compiling(piece)
            progress.info("compiling a piece of %d nodes", len(piece.graph.graph.nodes))
            return self._compiler.compile(edit.working_copy(piece.graph), self._settings)

        with observer.stage("compile"):
            each_apart = self._backend.post_grad_passes
            with self._compiler.compiling():
                codes = list(map(compile_piece, pieces)) if each_apart else share.compile_once(compile_piece, pieces)
            for code in codes if not self._to_store else ():
                self._compiler.wait(code)
        return codes


@functools.cache
def shared_default() -> Backend:
    return Backend()


def default_backend(graph_module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Compile a graph for `torch.compile(backend="fxgraft")`."""
    return shared_default()(graph_module, example_inputs, **options)
