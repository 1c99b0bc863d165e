"""Without a GPU the kernels run in Triton's interpreter."""

import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from tiny import Transformer, ids
from watching import agrees

import fxgraft as fg
from fxgraft.kernels.add_rms_norm import rule as add_rms_norm
from fxgraft.kernels.rope import rule as rope
from fxgraft.kernels.swiglu import rule as swiglu

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
pytest.importorskip("triton", reason="needs the triton extra")


def examples(name, dtype):
    def new(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    return {
        "add_rms_norm": [
            (new(2, 3, 37), new(2, 3, 37), new(37), 1e-5),
            (new(8, 3).T, new(3, 16)[:, ::2], new(16)[::2], 0.5),
            (new(0, 8), new(0, 8), new(8), 1e-5),
        ],
        "swiglu": [new(2, 3, 2200).chunk(2, -1), (new(5, 3).T, new(3, 5)), (new(7) * 200, new(7))],
        "rope": [
            (new(2, 5, 3, 12).transpose(1, 2), new(2, 1, 5, 12), new(1, 1, 5, 12)),
            (new(3, 16)[:, :6], new(6), new(6, 3).T),
        ],
    }[name]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["add_rms_norm", "swiglu", "rope"])
def test_kernel_agrees_with_its_pattern(name, dtype):
    rule, launcher = (import_module(f"fxgraft.kernels.{name}.{part}") for part in ("rule", "triton_kernel"))
    op, kernel = getattr(rule, name), getattr(launcher, name)
    tolerance = 8 * torch.finfo(dtype).eps
    for args in examples(name, dtype):
        assert rule.fits(*args)
        torch.testing.assert_close(
            kernel(*args), op.reference(*args), rtol=tolerance, atol=tolerance, check_stride=True
        )


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from fxgraft.kernels.add_rms_norm.triton_kernel import _add_rms_norm
from fxgraft.kernels.rope.triton_kernel import _rope
from fxgraft.kernels.swiglu.triton_kernel import _swiglu

for kernel, types, constants in [
    (_add_rms_norm, ["*bf16"] * 5 + ["fp32"], {"width": 576, "block": 1024}),
    (_swiglu, ["*fp16"] * 3 + ["i64", "i64", "i32"], {"block": 1024}),
    (_rope, ["*fp32"] * 4 + [("i32",) * 3] * 4, {"width": 48, "block": 64}),
]:
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).name)
"""


def test_the_kernels_compile_for_a_gpu(tmp_path):
    """The interpreter takes Python that the compiler refuses."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["_add_rms_norm", "_swiglu", "_rope"], done.stderr


def test_what_a_kernel_cannot_take_is_refused():
    x = torch.ones(2, 8)
    assert not add_rms_norm.fits(x.bfloat16(), x.bfloat16(), torch.ones(8), 1e-5)
    assert not swiglu.fits(x, x[:1])
    assert not rope.fits(x, x[None], x)
    assert not rope.fits(*[torch.ones(2, 7)] * 3)


def test_the_rules_leave_a_cpu_alone():
    watch = agrees(Transformer(), ids(), passes=fg.triton_rules())
    assert not watch.count
    assert "`when` said no" in watch.reasons


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_the_rules_on_a_gpu():
    args = (ids()[0].cuda(),)
    with torch.device("cuda"), torch.no_grad():
        report = fg.check(Transformer(), args, backend=fg.Backend(fg.triton_rules()))
    report.assert_ok()
    assert report.matches == {"add_rms_norm": 6, "swiglu": 3, "rope": 0}
