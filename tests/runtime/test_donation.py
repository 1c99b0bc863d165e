"""A backward pass overwrites what was saved for it alone, and adds an embedding's rows into a tied gradient."""

import pytest
import torch
import torch.nn.functional as F
from watching import agrees, tensors

import fxgraft as fg
from fxgraft.runtime import donation


def test_saved_tensors_are_overwritten_unless_they_are_retained_or_seen(monkeypatch, tmp_path):
    monkeypatch.setattr(donation, "LEAST_BYTES", 0)

    def program(x, w):
        shown = x @ w.T
        return (x @ w).sin().sum() + shown.sin().sum(), shown

    def step(run, args):
        """Return the results, and how many saved tensors the last backward pass has changed."""
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append((t, t.clone())) or t, lambda t: t):
            loss, shown = run(*args)
        grads = [torch.autograd.grad(loss, args, retain_graph=retain) for retain in (True, True, False)]
        return (loss, shown, grads), sum(not torch.equal(*pair) for pair in saved)

    for warm in False, True:
        torch.compiler.reset()
        compiled = fg.compile(program, fg.Backend(cache=tmp_path), dynamic=True)
        for rows in 5, 7:
            args = tensors((rows, 6), (6, 6), requires_grad=True)
            found, overwritten = step(compiled, args)
            torch.testing.assert_close(found, step(program, args)[0], rtol=1e-4, atol=1e-4)
            assert overwritten == 1
        assert [start.warm for start in fg.starts(compiled)] == [warm]


@pytest.mark.parametrize(
    ("options", "in_place"), [({}, True), ({"padding_idx": 2}, True), ({"scale_grad_by_freq": True}, False)]
)
def test_a_tied_weight_needs_no_second_table(options, in_place):
    def program(weight, ids):
        return F.linear(F.embedding(ids, weight, **options).sin(), weight)

    watch = agrees(program, (torch.randn(7, 4, requires_grad=True), torch.tensor([[1, 2, 1], [2, 6, 1]])))
    assert bool(fg.graph.find_all(watch.finals[1], "aten::embedding_dense_backward")) != in_place


def test_the_training_rules_save_no_result_of_a_pointwise_op():
    def program(x, w):
        return (F.silu(x @ w) * (x @ w.flip(0))) @ w.T

    def saved(passes):
        watch = agrees(program, tensors((64, 4), (4, 32), requires_grad=True), passes=passes, tolerance=1e-3)
        return sum(node.meta["val"].shape == (64, 32) for node in watch.finals[0].graph.output_node().all_input_nodes)

    assert saved(fg.training_rules()) == 2 < saved([])
