"""Grafts a fused C++ SwiGLU kernel into an unedited language model, and checks that it fired and is right.

python examples/fused_kernel.py [MODEL_ID_OR_FOLDER]
"""

import os
import sys
from pathlib import Path

import ninja
import torch
from torch.utils import cpp_extension
from transformers import AutoModelForCausalLM

import fxgraft as fg

os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # The loader runs ninja, also from a venv that is not activated.
isa = torch.backends.cpu.get_cpu_capability()  # at::vec picks its instructions by these two macros.
flags = ["-O3", "-fopenmp", "-march=native", f"-DCPU_CAPABILITY={isa}", f"-DCPU_CAPABILITY_{isa}"]
cpp_extension.load("fused_kernel", [str(Path(__file__).with_suffix(".cpp"))], flags, is_python_module=False)


@fg.op("example::swiglu")
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return (torch.nn.functional.silu(gate) * up).contiguous()


def supported(gate: torch.Tensor, up: torch.Tensor) -> bool:
    return gate.shape == up.shape and gate.dtype == up.dtype and gate.dtype != torch.float64


swiglu.kernel("cpu", when=supported, name="fused")(torch.ops.fused_kernel.swiglu.default)

gate, up = torch.randn(2, 33, 202).chunk(2, dim=-1)
fg.check_op(swiglu, (gate, up), (gate.mT, up.mT), (gate.bfloat16(), up.bfloat16())).assert_ok()

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
ids = torch.randint(model.config.vocab_size, (1, 32))
backend = fg.Backend([fg.Rule(fg.patterns.swiglu, swiglu)])

report = fg.check(model, (ids,), {"use_cache": False}, backend=backend, expect={swiglu: model.config.num_hidden_layers})
print(report)
report.assert_ok()  # Then use it: torch.compile(model, backend=backend)
