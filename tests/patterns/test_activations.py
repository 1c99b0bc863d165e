import math

import pytest
import torch
import torch.nn.functional as F
from processes import forked
from watching import agrees, barrier, tensors

import fxgraft as fg

GELUS = [
    lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))),
    lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
    lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
    lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    lambda x: F.gelu(x, approximate="tanh"),
]


def opaque(pattern):
    return fg.Rule(pattern, lambda *args: barrier(pattern(*args)))


@pytest.mark.parametrize("gelu", GELUS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_gelu_tanh(gelu, dynamic):
    assert agrees(gelu, tensors((3, 8)), passes=[opaque(fg.patterns.gelu_tanh)], dynamic=dynamic).count == 1
    assert len(agrees(gelu, tensors((3, 8)), passes=None, dynamic=dynamic).calls("aten::gelu")) == 1


@pytest.mark.parametrize("gelu", GELUS)
def test_geglu(gelu):
    assert agrees(lambda a, b: b * gelu(a), tensors((3, 8), (3, 8)), passes=[opaque(fg.patterns.geglu)]).count == 1


@pytest.mark.parametrize(
    "other", [lambda x: F.gelu(x), lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))]
)
def test_other_gelus_are_left(other):
    assert agrees(other, tensors((3, 8)), passes=[opaque(fg.patterns.gelu_tanh)]).count == 0


@pytest.mark.parametrize(
    "program",
    [
        lambda a, b: F.silu(a) * b,
        lambda a, b: b * (a.sigmoid() * a),
        lambda a, b: a * (a.sigmoid() * b),
        lambda a, b: F.silu(a.float()).to(a.dtype) * b,
        lambda a, b: F.silu(a[:, :4]) * a[:, 4:],
        lambda a, b: F.silu(a + b, inplace=True).mul_(b),
    ],
)
def test_swiglu(program):
    args = tensors((3, 8), (3, 8), dtype=torch.bfloat16)
    assert agrees(program, args, passes=[opaque(fg.patterns.swiglu)], tolerance=3e-2).count == 1


def test_importing_the_library_traces_nothing(tmp_path):
    script = """
import sys
traced = []
sys.setprofile(lambda frame, event, _: traced.append(1) if frame.f_code.co_name == "make_fx" else None)
import fxgraft as fg
fg.patterns.attention, fg.default_rules()
assert not traced
"""
    (tmp_path / "script.py").write_text(script)
    done = forked(tmp_path / "script.py")
    assert done.returncode == 0, done.stderr


def test_the_default_rule_on_integers():
    x = torch.arange(5)
    torch.testing.assert_close(torch.compile(GELUS[0], backend=fg.Backend(compiler="eager"))(x), GELUS[0](x))
