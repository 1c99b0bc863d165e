"""Compiling a piece with Inductor, inside the compile of the graph that it was cut from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes, toolchain
from fxgraft._torch.aot import input_position, lifted_constants, needs_no_wrapper
from fxgraft.cache.machine import machine
from fxgraft.compilers.eager import EagerInstead
from fxgraft.compilers.inductor import batches, builds, config, graph_trees, hooks
from fxgraft.compilers.inductor.cached_piece import CachedPiece
from fxgraft.compilers.inductor.old_values import note_overlaps
from fxgraft.compilers.protocol import Compiler, Settings, example_inputs
from fxgraft.graph.identity import identify
from fxgraft.graph.meta import DONATED
from fxgraft.graph.values import value_of
from fxgraft.observer import Code


class Inductor(Compiler):
    runs_post_grad_passes = True
    overwrites_donated = True

    def start(self) -> None:
        toolchain.prepare()

    def load(self) -> None:
        from torch._inductor import codecache, compile_fx, graph  # noqa: F401
        from torch._inductor.codegen import cpp  # noqa: F401

        codecache.torch_key()

    def compiling(self) -> AbstractContextManager[None]:
        return batches.across_pieces()

    def check(self, settings: Settings) -> None:
        config.refuse_global_freezing(settings.inductor_config)

    def has_later_passes(self, settings: Settings) -> bool:
        return bool(config.post_grad_hooks(settings.inductor_config) or settings.post_grad_passes)

    def compile(self, module: fx.GraphModule, settings: Settings) -> Code:
        toolchain.precompile_header()
        try:
            if any(tensor.is_cpu for tensor in _tensors_of(module)):
                with config.configured(settings.inductor_config):
                    config.require_cpp_compiler()
        except config.MissingCompiler as error:
            if self.has_later_passes(settings):  # They would be left out.
                raise
            return EagerInstead(module, str(error))
        earlier, last = config.post_grad_hooks(settings.inductor_config), None
        if settings.autotuner is not None and self.has_later_passes(settings):
            last = settings.autotuner.choose_post_grad
        module.recompile()
        note_overlaps(module.graph)
        hook = hooks.post_grad_hook(settings.post_grad_passes, settings.observer, earlier, last)
        entries = {**settings.inductor_config, config.POST_GRAD_HOOK: hooks.keeping_strides(module, hook)}
        # Torch's own key leaves out the instruction set, though the code that it stores is written for one.
        key = f"{identify(module).key} {_donated(module)} {machine()}" if settings.cache else None
        return _compile(module, example_inputs(module), _entries_for(module, entries, key), key, settings.trusts_inputs)

    def wait(self, code: Code) -> None:
        if isinstance(code, builds.BuiltPiece):
            code.finish()


def _tensors_of(module: fx.GraphModule) -> list[torch.Tensor]:
    return [leaf for leaf in fakes.tree_leaves(list(map(value_of, module.graph.nodes))) if torch.is_tensor(leaf)]


def _donated(module: fx.GraphModule) -> list[int]:
    return [at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if DONATED in node.meta]


def _entries_for(module: fx.GraphModule, entries: Mapping[str, Any], key: str | None) -> dict[str, Any]:
    """Return Inductor's config for one piece."""
    tensors = _tensors_of(module)
    found = {**entries, graph_trees.SETTING: False}  # CUDA graphs go around runs of pieces.
    found[config.FREEZING] = False  # A piece of a training graph is compiled without gradients too.
    is_on_cpu = all(tensor.is_cpu for tensor in tensors)
    # Left alone, Inductor skips the roundings to half precision that eager makes between fused ops. On a GPU that is
    # the lesser harm, as the setting also turns off fused multiply-add and sets an environment variable.
    if is_on_cpu and any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in tensors):
        found.setdefault("emulate_precision_casts", True)
    if key is None:
        found |= {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    if is_on_cpu and config.setting(builds.SCHEDULER_HOOK, entries) is None:
        any_threads = config.setting("cpp.threads", entries) < 1
        found[builds.SCHEDULER_HOOK] = builds.scheduler_hook(any_threads)
        if any_threads:  # For one thread, Inductor would write no parallel loop.
            found["cpp.threads"] = max(torch.get_num_threads(), 2)
    return found


def _compile(
    module: fx.GraphModule, inputs: Sequence[Any], entries: dict[str, Any], key: str | None, trusts_inputs: bool
) -> Code:
    """Run Inductor. `key` goes into the keys of torch's caches, which miss some of what it covers."""
    from torch._functorch import config as functorch_config
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    mode = fakes.mode_of(inputs)
    for node in module.graph.nodes:  # The partitioner has acted on these marks, and a second trace would again.
        node.meta = {name: value for name, value in node.meta.items() if name not in ("recompute", "ac_graph_id")}
    direct: list[Code] = []

    def inner(graph: fx.GraphModule, graph_inputs: Sequence[Any], **options: Any) -> Any:
        held = [module.get_buffer(name) for name in lifted_constants(graph)]
        if donated := _donated(module):  # Inductor takes donations in a backward graph alone.
            places = enumerate(map(input_position, graph.graph.find_nodes(op="placeholder")))
            metadata: Any = TracingContext.get().fw_metadata
            metadata.bw_donated_idxs, options["is_backward"] = [at for at, own in places if own in donated], True
        compiled: Any = compile_fx_inner(graph, graph_inputs, **options)
        source = getattr(compiled, "source_code", "")
        if needs_no_wrapper(graph, len(inputs), len(held)) and source and not compiled.torchbind_constants:
            scope = getattr(compiled.current_callable, "__globals__", {})
            if builds.is_self_contained(source) and scope.get("call") == compiled.current_callable:
                direct.append(builds.BuiltPiece(scope, source, compiled.constants or {}, held, trusts_inputs))
            elif not options.get("cpp_wrapper"):  # Its source would not tell which ops a warm start needs.
                direct.append(CachedPiece(compiled, entries, held))
        return compiled

    with (
        fakes.real_tensors(),
        tracing(TracingContext(mode)),
        _floats_hidden(mode),
        fakes.as_lowered(),
        torch.compiler.config.patch(cache_key_tag=f"{torch.compiler.config.cache_key_tag}fxgraft {key}"),  # type: ignore[attr-defined]
        # A hit in AOTAutograd's cache would pass `inner` by.
        functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        wrapped: Any = compile_fx(module, inputs, inner_compile=inner, config_patches=entries)
    return direct[0] if len(direct) == 1 else wrapped


@contextmanager
def _floats_hidden(mode: fakes.FakeTensorMode) -> Iterator[None]:
    """Hide the open floats, as AOTAutograd has Dynamo fix each one that its graph does not use as a number."""
    values = mode.shape_env.backed_var_to_val if mode.shape_env else {}
    hidden = {symbol: values.pop(symbol) for symbol in list(values) if not symbol.is_integer}
    try:
        yield
    finally:
        values.update(hidden)
