import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from watching import agrees, tensors

import fxgraft as fg
from fxgraft.kernels.linear_cross_entropy import op as chunked

RULES = fg.training_rules()


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "_FEWEST_LOGITS", 1)
    monkeypatch.setattr(chunked, "_BLOCK", 30)


def arguments(rows=7, ignored=2):
    labels = torch.randint(11, (2, rows))
    labels[:, :ignored] = -100
    return *tensors((2, rows, 6), (11, 6), (11,), requires_grad=True), labels


def loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, 11), labels.reshape(-1), **options)


def under_autocast(x, w, b, labels):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return loss(F.linear(x, w).float(), labels)


SPELLINGS = {
    "mean": lambda x, w, b, labels: loss(F.linear(x, w, b), labels),
    "sum": lambda x, w, b, labels: loss(F.linear(x, w), labels, reduction="sum") / (labels > 0).sum(),
    "shifted": lambda x, w, b, labels: loss(F.linear(x, w)[:, :-1].contiguous(), labels[:, 1:]),
    "scaled": lambda x, w, b, labels: loss(F.linear(x, w) / 3, labels.clamp(min=4), ignore_index=4),
    "capped": lambda x, w, b, labels: loss(torch.tanh(F.linear(x, w) / 2.0) * 2.0, labels),
    "frozen": lambda x, w, b, labels: loss(F.linear(x, w.detach()), labels),
    "half": lambda x, w, b, labels: loss(F.linear(x.bfloat16(), w.bfloat16()), labels),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_loss_and_gradients_are_eagers(name):
    watch = agrees(SPELLINGS[name], arguments(), passes=RULES, tolerance=0.02 if name in ("half", "autocast") else 1e-5)
    assert watch.count == 1, watch.reasons
    assert not any(fg.graph.find_all(graph, "aten::mm") for graph in watch.finals)


def test_dynamic_sizes_and_a_batch_with_no_label():
    watch = agrees(SPELLINGS["mean"], arguments(), arguments(9), arguments(5, ignored=5), passes=RULES, dynamic=True)
    assert (watch.graphs, watch.count) == (1, 1)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"weight": torch.arange(11.0)}, {"reduction": "none"}])
def test_another_loss_is_left_alone(options):
    assert not agrees(lambda x, w, b, labels: loss(F.linear(x, w), labels, **options), arguments(), passes=RULES).count


@pytest.mark.parametrize("label", [11, -1])
def test_a_label_out_of_range_raises(label):
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        chunked.linear_cross_entropy(*tensors((1, 6), (11, 6)), None, torch.tensor([label]), -100, 1, None, [False] * 3)


def test_no_tensor_holds_all_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend([result.numel()] if torch.is_tensor(result) else [])
            return result

    (x, weight), labels = tensors((200, 6), (100, 6)), torch.randint(100, (200,))
    with Sizes():
        chunked.linear_cross_entropy.reference(x, weight, None, labels, -100, 1, None, [True, True, False])
    assert max(sizes) == x.numel()
