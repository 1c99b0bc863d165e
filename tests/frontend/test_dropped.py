import copy
import dataclasses
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from watching import Watch

import fxgraft as fg


class Named(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Fields:
    loss: torch.Tensor
    logits: torch.Tensor


def plain(loss, logits):
    return loss, logits


class Head(nn.Linear):
    def __init__(self, kind=Named):
        super().__init__(6, 11)
        self.kind = kind

    def forward(self, x, labels):
        logits = super().forward(x)
        return self.kind(loss=F.cross_entropy(logits.view(-1, 11), labels.view(-1)), logits=logits)


def batch(rows=3):
    return torch.randn(2, rows, 6), torch.randint(11, (2, rows))


def watched(model, **options):
    watch = Watch()
    return fg.compile(
        model, fg.Backend(fg.training_rules(), compiler="eager").replace(observer=watch), **options
    ), watch


@pytest.mark.parametrize(("kind", "name"), [(Named, "logits"), (Fields, "logits"), (dict, "logits"), (plain, -1)])
def test_the_output_is_none_and_the_rule_fires(kind, name):
    model, args = Head(kind), batch()
    compiled, watch = watched(model, drop_in_training=[name])
    found, expected = compiled(*args), model(*args)
    assert type(found) is type(expected) and watch.count == 1
    assert items(found) == [pytest.approx(items(expected)[0]), None]


def items(output):
    values = (
        vars(output).values() if isinstance(output, Fields) else output.values() if type(output) is dict else output
    )
    return [value if value is None or value.dim() else value.item() for value in values]


def test_the_refusal_names_the_option():
    compiled, watch = watched(Head())
    assert compiled(*batch()).logits is not None
    assert watch.count == 0 and 'drop_in_training=["logits"]' in watch.reasons


def test_it_is_kept_in_eval_mode_and_without_gradients_and_a_copy_drops_it_too():
    compiled, args = fg.compile(Head(), fg.Backend(compiler="eager"), drop_in_training=["logits"]), batch()
    assert compiled.forward(*args).logits is None and copy.deepcopy(compiled)(*args).logits is None
    with torch.compiler.set_stance("force_eager"):
        assert compiled(*args).logits is None
    with torch.no_grad():
        assert compiled(*args).logits.shape == (2, 3, 11)
    assert compiled.eval()(*args).logits.shape == (2, 3, 11)


def test_a_warm_start_is_for_the_same_names_alone(tmp_path):
    model, found = Head(), []
    for names in ["logits"], ["logits"], []:
        torch.compiler.reset()
        backend = fg.Backend(fg.training_rules(), compiler="eager", cache=tmp_path)
        compiled = fg.compile(model, backend, dynamic=True, drop_in_training=names)
        for args in batch(3), batch(5):
            outputs = compiled(*args), model(*args)
            torch.testing.assert_close(*(torch.autograd.grad(output.loss, model.weight) for output in outputs))
        found.append((outputs[0].logits is None, [start.warm for start in fg.starts(compiled)]))
    assert found == [(True, [False]), (True, [True]), (False, [False])]


def test_bad_names_are_refused():
    with pytest.raises(TypeError, match="must be a list"):
        fg.compile(Head(), drop_in_training="logits")
    with pytest.raises(TypeError, match="needs a module"):
        fg.compile(torch.sin, drop_in_training=["logits"])
    with pytest.raises(ValueError, match="names 'logit', but the model returned a Named with loss, logits"):
        watched(Head(), drop_in_training=["logit"])[0](*batch())
