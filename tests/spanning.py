"""Programs whose behaviour spans a cut at `barrier` or `scale_`."""

import torch
from watching import barrier, scale_


def shape_is_kept(x, w):
    shape = x.shape
    return barrier(x.flatten().exp()).view(shape) * shape[0]


def results_of_one_op_on_both_sides(x, w):
    values, indices = x.topk(2)
    return barrier(values) + indices


def view_is_written_later(x, w):
    base = x.sin()
    column = base.t()[1]
    scale_(column, 2.0)
    column.add_(barrier(base)[:, 0])
    return base, column


def autocast_spans(x, w):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = barrier(x @ w) @ w
    return low, x @ w


def grad_mode_spans(x, w):
    with torch.no_grad():
        frozen = barrier(x @ w).cos()
    return barrier(x @ w) * frozen, frozen


def random_numbers_keep_their_order(x, w):
    return torch.rand_like(x) + barrier(torch.randn_like(x)) * torch.rand_like(x)


def only_cuts(x, w):
    scale_(x, 2.0)
    return barrier(barrier(x)), x, None


def size_depends_on_data(x, w):
    kept = barrier(x[x > 0])
    return kept.sin().sum() + kept.shape[0]


PROGRAMS = [
    shape_is_kept,
    results_of_one_op_on_both_sides,
    view_is_written_later,
    autocast_spans,
    grad_mode_spans,
    random_numbers_keep_their_order,
    only_cuts,
    size_depends_on_data,
]


def call(rows):
    return torch.randn(rows, 6), torch.randn(6, 6, requires_grad=True)
