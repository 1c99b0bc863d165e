"""`split_at`: programs whose behaviour spans a cut."""

import pytest
import torch
import torch.nn.functional as F
from spanning import PROGRAMS, autocast_spans, call, shape_is_kept, size_depends_on_data, view_is_written_later
from tiny import Transformer, ids
from watching import agrees, barrier, scale_, tensors

import fxgraft as fg


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_behaviour_spans_a_cut(program, dynamic):
    watch = agrees(
        program,
        call(3),
        call(5),
        split_at=[barrier, "watching::scale_"],
        dynamic=dynamic,
        tolerance=3e-2 if program is autocast_spans else 1e-4,
    )
    assert not any(fg.graph.find(piece.graph, [barrier, scale_]) for piece in watch.pieces)
    assert watch.graphs == (1 if dynamic else 2)


@pytest.mark.parametrize("program", [shape_is_kept, view_is_written_later, size_depends_on_data])
def test_with_inductor(program):
    assert agrees(program, call(3), call(5), split_at=[barrier, scale_], dynamic=True, compiler="inductor").graphs == 1


@pytest.mark.parametrize("name", [F.scaled_dot_product_attention, "aten::scaled_dot_product_attention"])
@pytest.mark.parametrize(("fused", "trained"), [(True, False), (False, False), (True, True)])
def test_attention_stays_outside(name, fused, trained):
    with torch.set_grad_enabled(trained):
        watch = agrees(Transformer(layers=4, fused=fused), ids(), passes=None, split_at=[name])
    assert not any("attention" in str(node.target) for piece in watch.pieces for node in piece.graph.graph.nodes)
    if not trained:
        assert (len(watch.pieces), watch.unique) == (5, 3)


def test_a_function_that_lowers_to_many_ops():
    watch = agrees(lambda x, w: F.normalize(x.exp()).sin(), call(3), split_at=[F.normalize])
    assert [len(fg.graph.find_all(piece.graph, ["aten::exp", "aten::sin", "aten::div"])) for piece in watch.pieces] == [
        1,
        1,
    ]


def test_a_compiler_of_the_users_own_gets_each_distinct_piece_once():
    seen = []

    def compiler(module, inputs):
        seen.append([tuple(each.shape) for each in inputs])
        return module

    agrees(lambda x: barrier(barrier(x.exp()).exp()).sum(), tensors((3,)), split_at=[barrier], compiler=compiler)
    assert seen == [[(3,)], [(3,)]]


@pytest.mark.parametrize("name", ["aten::add", torch.add, "aten.add.Tensor"])
def test_an_aten_op_in_any_spelling(name):
    watch = agrees(lambda x: torch.add((x.exp() + x).sin(), x).cos().add(x).tan(), tensors((3,)), split_at=[name])
    assert len(watch.pieces) == 4


def test_graph_breaks():
    def program(x):
        y = barrier(x.exp()).sin()
        torch._dynamo.graph_break()
        return barrier(y.add_(1)).cos()

    assert agrees(program, tensors((3,)), split_at=[barrier], fullgraph=False).graphs == 2


def test_a_name_that_is_no_op():
    with pytest.raises(ValueError, match="watching::barrier"):
        fg.Backend(split_at=["watching::barier"])
