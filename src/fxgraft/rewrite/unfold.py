"""Giving a written view a node of its own, so that a pattern's parameter can stand for it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fxgraft._torch import wrappers, writes
from fxgraft.graph import View, arguments, edit, layout, output
from fxgraft.graph.values import sizes, value_of
from fxgraft.rewrite.scene import Scene
from fxgraft.rewrite.skeleton import Skeleton

aten = torch.ops.aten

_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.as_strided.default: aten.as_strided_scatter.default}


def unfold_written_views(scene: Scene, skeleton: Skeleton) -> None:
    """Turn `op_(view(base))`, for the writing ops of a pattern, into a view, a write and a scatter back."""
    for own in skeleton.scene.graph.nodes:
        if wrappers.has_functional_writes(own):
            for node in scene.nodes(skeleton.form(skeleton.scene.ref(own).term).kind):
                for name, argument in arguments(node).items() if wrappers.has_functional_writes(node) else ():
                    if isinstance(argument, View) and writes.is_only_view_of_base(node, name):
                        _unfold(scene, node, name, argument)


def _unfold(scene: Scene, node: fx.Node, name: str, view: View) -> None:
    graph, updated = node.graph, output(node, name)
    with graph.inserting_before(node):
        part = edit.call(node, view.op, view.base, *view.args)
        is_reshape = (
            layout.is_contiguous(value_of(part))
            and layout.is_contiguous(value_of(view.base))
            and _numel(part) == _numel(view.base)
        )
        if is_reshape and view.op is aten.as_strided.default:
            part.target, part.args = aten.view.default, (view.base, view.args[0])
    writes.replace_base(node, name, part)
    edit.infer(node)
    added = [part]
    if updated is not None:
        with graph.inserting_before(updated):
            new = edit.call(node, operator.getitem, *updated.args)
            if part.target is aten.view.default:
                whole = edit.call(node, aten.view.default, new, _shape_of(view.base))
            else:
                whole = edit.call(node, _SCATTERS[view.op], view.base, new, *view.args)
        updated.replace_all_uses_with(whole)
        graph.erase_node(updated)
        scene.changed(whole)
        added += [new, whole]
    scene.changed(part)
    scene.added(added)


def _numel(node: fx.Node) -> Any:
    return layout.numel(sizes(value_of(node).shape))


def _shape_of(node: fx.Node) -> list[Any]:
    shape = sizes(value_of(node).shape)
    return [
        size if isinstance(size, int) else edit.call(node, aten.sym_size.int, node, dim)
        for dim, size in enumerate(shape)
    ]
