"""Grafts a layer in the format of Hugging Face's `kernels`, from a local folder, into a model that has no hook for it.

python examples/kernels_layer.py [MODEL_ID_OR_FOLDER]
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from kernels import get_local_kernel
from transformers import AutoModelForCausalLM

import fxgraft as fg

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
layer = get_local_kernel(Path(__file__).with_suffix(""), backend="cpu").layers.RMSNorm
eps = model.config.rms_norm_eps


def with_layer(hidden_states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return layer.forward(SimpleNamespace(weight=weight, variance_epsilon=eps), hidden_states)


pattern = fg.Pattern.of_module(model.model.norm, (torch.ones(2, model.config.hidden_size),))
backend = fg.Backend([fg.Rule(pattern, with_layer, name="norm", required=True)], compiler="eager")

report = fg.check(model, (torch.randint(model.config.vocab_size, (1, 32)),), {"use_cache": False}, backend=backend)
print(report)
assert report.ok and report.matches["norm"] == 2 * model.config.num_hidden_layers + 1
