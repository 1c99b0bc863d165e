"""Adding an embedding's gradient into the other gradient of a tied weight, row by row.

Autograd makes a table of zeros for it and then adds the two, which takes two more tensors of the weight's size.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxgraft.graph import edit, effects
from fxgraft.graph.traits import aten
from fxgraft.graph.values import signature, value_of


def add_rows_in_place(graph: fx.Graph) -> None:
    """Edit a backward graph that has its mutations."""
    for table in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        args: Any = table.args
        rows, indices, _, padding, is_scaled = args
        total = next(iter(table.users), table)
        if len(table.users) != 1 or total.target is not aten.add.Tensor or total.kwargs or is_scaled:
            continue
        other = total.args[total.args[0] is table]
        is_exact = value_of(table).dtype in (torch.float32, torch.float64)  # Half precision is summed in float32.
        if not (is_exact and isinstance(other, fx.Node) and other is not table and _is_spare(other, total)):
            continue
        with graph.inserting_before(total):
            is_padding = edit.call(
                table, aten.unsqueeze.default, edit.call(table, aten.eq.Scalar, indices, padding), -1
            )
            rows = edit.call(table, aten.masked_fill.Scalar, rows, is_padding, 0)
            write = graph.call_function(aten.index_put_.default, (other, [indices], rows, True))
        write.meta = edit.provenance(table) | {"val": value_of(other)}
        total.replace_all_uses_with(other)
        edit.erase_unused([table, total])


def _is_spare(value: fx.Node, total: fx.Node) -> bool:
    """Return whether a value is laid out like the sum, in new storage that nothing but the sum reads."""
    root = effects.root(value)
    is_alike = signature(value_of(value)) == signature(value_of(total))
    return is_alike and root.op == "call_function" and all(len(alias.users) == 1 for alias in effects.aliases(root))
