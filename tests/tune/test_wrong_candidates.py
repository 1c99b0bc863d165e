"""Candidates of a `Fastest` that one call on small positive numbers would let through."""

import pytest
import torch
from watching import Watch

import fxgraft as fg

remembered = {}


@torch.library.custom_op("wrong_candidates::remembers", mutates_args=())
def remembers(x: torch.Tensor) -> torch.Tensor:
    return remembered.setdefault((x.data_ptr(), x.shape), x.abs()).clone()


remembers.register_fake(torch.empty_like)

CANDIDATES = {
    "remembers": lambda x: remembers(x),
    "only_positive": lambda x: x * 1,
    "only_small": lambda x: x.abs().clamp(max=1),
    "right": lambda x: x * x.sign(),
}


@pytest.mark.parametrize(
    ("pattern", "candidates"),
    [(lambda x: x.abs(), CANDIDATES), (lambda x: x.sqrt(), {"right": lambda x: x.abs() ** 0.5})],
)
def test_only_those_that_are_right_on_other_values_are_timed(pattern, candidates):
    choices, watch = [], Watch()
    watch.tuned = choices.append
    backend = fg.Backend(compiler="eager", tune=[fg.Fastest(pattern, candidates)], cache=False)
    x = torch.rand(4, 8) * 3
    torch.testing.assert_close(fg.compile(pattern, backend.replace(observer=watch))(x), pattern(x))
    assert [set(choice.seconds) for choice in choices] == [{"aten", "right"}]
