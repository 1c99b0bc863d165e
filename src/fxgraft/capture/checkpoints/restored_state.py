"""Letting a checkpoint set an attribute and set it back, as a context manager does.

Dynamo refuses a checkpoint with side effects, since its recomputation would not repeat them. These leave no trace.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch._dynamo.variables.base import AttributeMutationExisting, VariableTracker

from fxgraft.capture.reuse.layer_calls import is_constant
from fxgraft.capture.reuse.mutations import holds_attributes_only, is_as_before

CHECKPOINT = "torch.utils.checkpoint.checkpoint"


def allow(output: Any) -> None:
    open_tracer = output.subtracer

    @contextmanager
    def subtracer(target: Any, prior: Any, description: str | None = None) -> Iterator[Any]:
        with open_tracer(target, prior, description) as tracer:
            is_checkpoint = description == CHECKPOINT and not tracer.allow_side_effects_in_hop
            with _judged_at_the_end(output, tracer) if is_checkpoint else nullcontext():
                yield tracer

    output.subtracer = subtracer


@contextmanager
def _judged_at_the_end(output: Any, tracer: Any) -> Iterator[None]:
    """Let a block set the attributes of older objects, and then have Dynamo judge those that are not as they were."""
    effects, store = output.side_effects, output.side_effects.store_attr
    earlier: dict[tuple[VariableTracker, str], VariableTracker | None] = {}

    def storing(owner: Any, name: str, *args: Any, **kwargs: Any) -> None:
        is_older = holds_attributes_only(owner) and isinstance(owner.mutation_type, AttributeMutationExisting)
        if not (is_older and output.current_tracer is tracer and name in getattr(owner.value, "__dict__", ())):
            return store(owner, name, *args, **kwargs)
        earlier.setdefault((owner, name), effects.store_attr_mutations.get(owner, {}).get(name))
        allowed, tracer.allow_side_effects_in_hop = tracer.allow_side_effects_in_hop, True
        try:
            return store(owner, name, *args, **kwargs)
        finally:
            tracer.allow_side_effects_in_hop = allowed

    effects.store_attr = storing
    try:
        yield
    finally:
        effects.store_attr = store
    for (owner, name), before in earlier.items():
        now = output.side_effects.store_attr_mutations[owner][name].unwrap()
        if not (is_as_before(owner, name, now) if before is None else _is_same(before.unwrap(), now)):
            output.side_effects.check_allowed_side_effect(owner)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (is_constant(first) and is_constant(second) and repr(first.value) == repr(second.value))
