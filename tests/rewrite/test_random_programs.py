"""Random programs with views, writes and planted sites give eager's result, and every planted site is found."""

import random

import pytest
import torch
from watching import agrees, barrier, scale_, tensors

import fxgraft as fg


@fg.op("planted::gate")
def gate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.sigmoid() * b


@fg.op("planted::gate_", mutates=("a",))
def gate_(a: torch.Tensor, b: torch.Tensor) -> None:
    a.copy_(a.sigmoid() * b)


RULES = [
    fg.Rule(lambda a, b: a.sigmoid() * b, gate),
    fg.Rule(lambda a, b: a.sigmoid() * b, lambda a, b: gate_(a, b) or a),
    fg.Rule(lambda a, b: a.sigmoid() * b, lambda a, b: gate(a.t(), b.t()).t()),
]
SITES = [
    "{a}.sigmoid() * {b}",
    "{b} * torch.sigmoid({a})",
    "{a}.sigmoid().mul_({b})",
    "{a}.sigmoid().t().clone().t().float() * {b}",
]
VALUES = [
    "{a}.t()",
    "{a}[:, :]",
    "{a}.flip(0)",
    "{a}.cos() + {b}",
    "({a} @ {b}).tanh()",
    "barrier({a})",
    "{a}.unsqueeze(0)[0]",
    "{a}.clone()",
]
WRITES = [
    "{a}.add_(1)",
    "{a}[1].mul_(0.5)",
    "{a}[:, 1:3] = {b}[:, :2].cos()",
    "{a}.t()[2:].copy_({b}[2:] + 1)",
    "scale_({a}, 0.5)",
    "scale_({a}[2], -1.0)",
    "scale_({a}[:, 1:], 0.25)",
    "{a}.index_fill_(0, torch.tensor([3]), 2.0)",
    "{a}.diagonal().sub_(1)",
]


def random_program(rng):
    names, lines, sites = ["x", "y"], [], []
    for step in range(rng.randint(6, 16)):
        kind = rng.choices([SITES, VALUES, WRITES], [2, 3, 3])[0]
        code = rng.choice(kind).format(a=rng.choice(names), b=rng.choice(names))
        lines.append(code if kind is WRITES else f"v{step} = {code}")
        if kind is not WRITES:
            names.append(f"v{step}")
        if kind is SITES:
            sites.append(f"v{step}.sum()" if rng.random() < 0.7 else f"v{step}")
    source = "\n    ".join(
        ["def program(x, y):", *lines, f"return [{', '.join([*sites, *rng.sample(names, 2), 'x + y'])}]"]
    )
    scope = {"torch": torch, "barrier": barrier, "scale_": scale_}
    exec(source, scope)
    return scope["program"], len(sites), source


def check(seed, compiler="eager"):
    rng = random.Random(seed)
    program, sites, source = random_program(rng)
    print(source)
    cuts = rng.choice([(), [barrier], [barrier, scale_]])
    watch = agrees(program, tensors((4, 4), (4, 4)), passes=[rng.choice(RULES)], split_at=cuts, compiler=compiler)
    assert watch.count == sites, watch.reasons


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed):
    check(seed)


def test_random_program_with_inductor():
    check(3, "inductor")
