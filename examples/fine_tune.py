"""Fine-tunes an unedited language model through transformers' Trainer, with a grafted kernel and no stored logits.

python examples/fine_tune.py [MODEL_ID_OR_FOLDER]
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fxgraft as fg


@fg.op("example::swiglu")
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up  # Your kernel goes in `@swiglu.kernel`.


def backward(ctx, grad):
    gate, up = ctx.saved_tensors
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


swiglu.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
ids = AutoTokenizer.from_pretrained(name)("A graft joins a shoot to a stock, and the two grow as one.").input_ids
rules = [fg.Rule(fg.patterns.swiglu, swiglu, required=True), *fg.training_rules(), *fg.default_rules()]
fast = fg.compile(model, fg.Backend(rules), drop_in_training=["logits"])

with tempfile.TemporaryDirectory() as folder:
    options = {"max_steps": 10, "logging_steps": 1, "learning_rate": 1e-4, "per_device_train_batch_size": 2}
    arguments = TrainingArguments(folder, gradient_checkpointing=True, save_strategy="no", report_to=[], **options)
    trainer = Trainer(fast, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 2)
    trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert losses[-1] < losses[0]
assert not any(start.graph_breaks for start in fg.starts(fast))
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}, with the kernel in every step")
