import pytest
import torch
from watching import agrees, barrier, tensors

import fxgraft as fg

RULES = [
    fg.Rule(each, lambda *args, each=each: barrier(each(*args)))
    for each in (fg.patterns.rope, fg.patterns.rope_interleaved)
]


def by_slices(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def by_chunks(x, cos, sin):
    low, high = x.chunk(2, dim=3)
    return sin * torch.cat([high.neg(), low], 3) + cos * x


def by_parts(x, cos, sin):
    (low, high), cos, sin = x.split(4, -1), cos[..., :4], sin[..., :4]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def partial(x, cos, sin):
    return torch.cat([by_slices(x[..., :4], cos[..., :4], sin[..., :4]), x[..., 4:]], -1)


def every_two(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2) * sin


def by_pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., :4], sin[..., :4]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def pairs_to_halves(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[..., :4], sin[..., :4]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1)


def by_complex_numbers(x, cos, sin):
    turns = torch.complex(cos[..., :4], sin[..., :4])
    return (
        torch.view_as_real(torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) * turns).flatten(3).type_as(x)
    )


def backwards(x, cos, sin):
    return x * cos + torch.cat((-x[..., :4], x[..., 4:]), dim=-1) * sin


@pytest.mark.parametrize(
    ("rotate", "sites"),
    [
        *((each, {"rope": 1}) for each in (by_slices, by_chunks, by_parts, partial, pairs_to_halves)),
        *((each, {"rope_interleaved": 1}) for each in (every_two, by_pairs, by_complex_numbers)),
        (backwards, {}),
    ],
)
@pytest.mark.parametrize("length", [1, 5])
def test_rotations(rotate, sites, length):
    def program(x, cos, sin):
        return rotate(x.transpose(1, 2), cos.unsqueeze(1), sin.unsqueeze(1)).transpose(1, 2).flatten(2)

    assert agrees(program, tensors((2, length, 3, 8), (2, length, 8), (2, length, 8)), passes=RULES).sites == sites
