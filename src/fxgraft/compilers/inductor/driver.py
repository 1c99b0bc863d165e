"""Inductor as a compiler of pieces, and its hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.bare import bare_call, lifted_constants
from fxgraft._torch.operators import OpOverload
from fxgraft.compilers.inductor import builds

POST_GRAD_HOOK = "post_grad_custom_post_pass"
PARTITION_OPS = "custom_should_partition_ops"


class MissingCompiler(RuntimeError):
    """Inductor found no C++ compiler."""


def settings(mode: str | None = None, options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`torch.compile`'s `mode` and `options` as entries of Inductor's config. Raises for one that does not exist."""
    if not options and not mode:
        return {}
    wrapper = torch._TorchCompileInductorWrapper(mode, None, None)
    for name, value in (options or {}).items():
        try:
            wrapper.apply_options({name: value})
        except RuntimeError as error:
            raise ValueError(
                f"Inductor cannot take the option {name!r}: {str(error).partition(', known options')[0]}"
            ) from None
    return wrapper.config


def configured(entries: Mapping[str, Any]) -> AbstractContextManager[None]:
    from torch._inductor import config

    return config.patch(dict(entries))


def setting(name: str, entries: Mapping[str, Any]) -> Any:
    from torch._inductor import config

    return entries[name] if name in entries else getattr(config, name)


def hooks_in(entries: Mapping[str, Any]) -> list[Any]:
    """The post-grad passes that Inductor would run with these entries."""
    hook = setting(POST_GRAD_HOOK, entries)
    return [] if hook is None else list(hook) if isinstance(hook, (list, tuple)) else [hook]


def hook(run: Callable[[fx.Graph], None], key: Callable[[], str | None]) -> Any:
    """A post-grad pass. Inductor caches its result under `key()`, or not at all if that is None."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Hook(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            run(graph)

        def uuid(self) -> str | None:
            return key()

        def __deepcopy__(self, memo: dict[int, Any]) -> Hook:
            return self

        def __reduce__(self) -> Any:  # Inductor pickles its config into its cache keys.
            return str, (key(),)

    return Hook()


def decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def is_lowered_by_inductor(op: OpOverload) -> bool:
    """Whether Inductor writes the op's code itself or takes it apart, and so never calls it."""
    from torch._inductor import lowering

    if op in decompositions() or op._can_decompose():
        return True
    return op in lowering.lowerings and op not in lowering.fallbacks


def partition_name(op: OpOverload) -> str:
    """The name by which the scheduler knows exactly this overload."""
    from torch._inductor.utils import get_op_names

    return get_op_names(op)[1]


def require_cpp_compiler() -> None:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise MissingCompiler(
            "Inductor needs a C++ compiler and found none: install g++ or set CXX, "
            'or use Backend(compiler="eager"), which is --compiler eager on the command line'
        ) from None


def compile_piece(
    module: fx.GraphModule, inputs: Sequence[Any], entries: Mapping[str, Any], key: str | None
) -> Callable[..., Any]:
    """Compile a lowered graph, which it takes over, inside the compile of the graph that it was cut from.

    `key` goes into the keys of torch's caches, which miss some of what it covers. With None they are not used.
    The piece's C++ may still be building on return; the first call waits for it.
    """
    from torch._functorch import config as functorch_config
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    mode = fakes.mode_of(inputs)
    for node in module.graph.nodes:  # The partitioner has acted on these marks, and a second trace would again.
        node.meta = {key: each for key, each in node.meta.items() if key not in ("recompute", "ac_graph_id")}
    # Left alone, Inductor skips the roundings to half precision that eager makes between fused ops.
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in module.graph.nodes}
    if dtypes & {torch.bfloat16, torch.float16}:
        entries = {"emulate_precision_casts": True, **entries}
    if key is None:
        entries = {**entries, "fx_graph_cache": False, "fx_graph_remote_cache": False}
    if _is_for_cpu(module) and setting(builds.SCHEDULER_HOOK, entries) is None:
        entries = {**entries, builds.SCHEDULER_HOOK: builds.scheduler_hook()}
    entries = {**entries, POST_GRAD_HOOK: _keeping_strides(module, entries[POST_GRAD_HOOK])}
    direct = []

    def inner(graph: fx.GraphModule, graph_inputs: Sequence[Any], **options: Any) -> Any:
        held = [module.get_buffer(name) for name in lifted_constants(graph)]
        compiled: Any = compile_fx_inner(graph, graph_inputs, **options)
        source = getattr(compiled, "source_code", "")
        call = bare_call(graph, len(inputs), len(held))
        if call is not None and not call.returned and builds.is_self_contained(source):
            scope = getattr(compiled.current_callable, "__globals__", {})
            if scope.get("call") == compiled.current_callable and not compiled.torchbind_constants:
                direct.append(builds.BuiltPiece(scope, source, compiled.constants or {}, held))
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
        wrapped: Any = compile_fx(module, inputs, inner_compile=inner, config_patches=dict(entries))
    return direct[0] if len(direct) == 1 else wrapped


def _keeping_strides(module: fx.GraphModule, before: Any) -> Any:
    """Return a hook that holds the outputs to the strides in `module`, for which later pieces are compiled.

    Inductor would keep those of its own trace, where a decomposition may have changed them.
    """
    outputs: Any = module.graph.output_node().args[0]
    values = [node.meta.get("val") for node in outputs]
    strides = [value.stride() if getattr(value, "layout", None) == torch.strided else None for value in values]

    def run(graph: fx.Graph) -> None:
        before(graph)
        meta = graph.output_node().meta
        if recorded := meta.get("original_output_strides"):  # A subgraph has none.
            recorded[len(recorded) - len(strides) :] = strides

    return hook(run, before.uuid)


def _is_for_cpu(module: fx.GraphModule) -> bool:
    values = fakes.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    return all(value.device.type == "cpu" for value in values if isinstance(value, torch.Tensor))


@contextmanager
def _floats_hidden(mode: fakes.FakeTensorMode) -> Iterator[None]:
    """AOTAutograd has Dynamo fix every open float that its graph does not use as a number, and no piece does."""
    values = mode.shape_env.backed_var_to_val if mode.shape_env else {}
    hidden = {symbol: values.pop(symbol) for symbol in list(values) if not symbol.is_integer}
    try:
        yield
    finally:
        values.update(hidden)
