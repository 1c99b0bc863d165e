"""A model that trains with activation checkpointing stays in one graph, where that changes nothing."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxgraft as fg

log = logging.getLogger("checkpoints")
calls = []


@fg.op("checkpoints::swiglu")
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


@swiglu.kernel("cpu")
def _(gate, up):
    calls.append(gate.shape)
    return F.silu(gate) * up


def backend(**options):
    calls.clear()
    return fg.Backend([fg.Rule(fg.patterns.swiglu, swiglu), *fg.training_rules()], compiler="eager", **options)


class Scope:
    def __init__(self):
        self.settings, self.entered = None, 0


class Model(nn.Module):
    def __init__(self, counts=False, returns=lambda leaf, result: result):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(5, 4).requires_grad_(False), nn.Linear(4, 4)
        self.scope, self.counts, self.returns = Scope(), counts, returns

    def layer(self, x):
        earlier, self.scope.settings = self.scope.settings, {"scale": x.mean()}
        if self.counts:
            self.scope.entered += 1
        log.warning("in the %s", "layer")
        result = F.silu(self.linear(x)) * (x + self.scope.settings["scale"])
        self.scope.settings = earlier
        return result

    def forward(self, ids):
        leaf = self.embedding(ids).requires_grad_()
        return self.returns(leaf, checkpoint(self.layer, leaf, use_reentrant=False).sum())


def test_one_graph_also_at_a_warm_start_and_in_the_check(tmp_path, monkeypatch):
    model, messages = Model(), []
    monkeypatch.setattr(log, "filters", [lambda record: messages.append(record.getMessage())])
    for warm in False, True:
        torch.compiler.reset()
        compiled = fg.compile(model, backend(cache=tmp_path), dynamic=True)
        for ids in torch.randint(5, (3,)), torch.randint(5, (6,)):
            expected = torch.autograd.grad(model(ids), model.linear.weight)
            messages.clear()
            torch.testing.assert_close(torch.autograd.grad(compiled(ids), model.linear.weight), expected)
            assert messages == ["in the layer"] and (*ids.shape, 4) in calls
        assert [(start.warm, list(start.graph_breaks)) for start in fg.starts(compiled)] == [(warm, [])]
    report = fg.check(model, (ids,), backend=backend(), grad=True, expect={swiglu: 1})
    report.assert_ok()
    assert not report.graph_breaks


def test_a_lasting_side_effect_is_repeated_as_in_eager():
    eager = Model(counts=True)
    compiled = fg.compile(copy.deepcopy(eager), backend())
    for model in eager, compiled:
        model(torch.arange(3)).backward()
    assert compiled.scope.entered == eager.scope.entered == 2
    assert any("side effect" in found.reason for found in fg.starts(compiled)[0].graph_breaks)


def test_a_new_leaf_that_is_returned_gets_its_gradient():
    eager, found = Model(returns=lambda leaf, result: (leaf, result)), []
    for model in eager, fg.compile(eager, backend(cache=False)):
        leaf, result = model(torch.arange(3))
        found.append(torch.autograd.grad(result, leaf))
    torch.testing.assert_close(*found)
    assert calls


def test_twenty_steps_of_the_trainer(tiny_llama, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (4, 9))]
    options = {"max_steps": 20, "logging_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 3e-3}
    options |= {"gradient_checkpointing": True, "save_strategy": "no", "report_to": [], "use_cpu": True}

    def losses(model):
        model.get_input_embeddings().requires_grad_(False)
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:20]]

    eager = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    required = backend()
    required.passes["linear_cross_entropy"].required = True
    compiled = fg.compile(copy.deepcopy(eager), required, drop_in_training=["logits"])
    expected = losses(eager)
    assert losses(compiled) == pytest.approx(expected, rel=1e-3) and expected[-1] < 0.9 * expected[0]
    assert len(calls) >= 2 * 20 and len(fg.starts(compiled)) == 1
