import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from mocks import offloaded
from torch import nn
from watching import tensors

import fxgraft as fg
from fxgraft.offload import coverage

onnxruntime = pytest.importorskip("onnxruntime")

from fxgraft.delegates.onnx import session, support  # noqa: E402


def mlp():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4), nn.Softmax(-1))
    return model.eval().requires_grad_(False)


def compiled(model, cache=False, **options):
    offload = fg.Offload(fg.delegates.OnnxRuntime(**options), require_full=True)
    return torch.compile(model, backend=fg.Backend(compiler="eager", offload=offload, cache=cache))


@pytest.fixture
def sessions(monkeypatch):
    """A weak reference to each session that is started."""
    started, start = [], session.Session.__init__

    def watched(self, *args):
        start(self, *args)
        started.append(weakref.ref(self))

    monkeypatch.setattr(session.Session, "__init__", watched)
    return started


def test_a_missing_kernel_is_found_before_compiling():
    def program(x):
        return (x @ x).float().relu().exp().neg()

    args = tensors((4, 4), dtype=torch.bfloat16)
    left, taken = offloaded(program, args, delegate=fg.delegates.OnnxRuntime(), backend={"tolerance": 2e-2}).blocks
    assert "aten::mm" in left.reasons[0] and "kernel for bfloat16" in left.reasons[0]
    assert taken.delegate is not None


@pytest.mark.parametrize(("options", "message"), [({"providers": "Abacus"}, "CPUExec"), ({"threads": 0}, "threads")])
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fg.delegates.OnnxRuntime(**options)


@pytest.mark.parametrize("frozen", [False, True])
def test_each_instance_of_a_model_gets_its_own_weights(frozen):
    models, (x,) = [mlp(), mlp()], tensors((3, 8))
    for model in models * 2:
        torch.testing.assert_close(compiled(model, frozen_weights=frozen)(x), model(x))


@pytest.mark.parametrize("frozen", [False, True])
def test_changed_weights_are_seen(frozen):
    model, (x,) = mlp(), tensors((3, 8))
    view = model[0].weight.numpy()
    run = compiled(model, frozen_weights=frozen)
    run(x)
    for change in (
        lambda: model[3].weight.mul_(2),
        lambda: model[1].running_mean.data.add_(1),
        lambda: (model.train()(x * 3 + 5), model.eval()),
        lambda: setattr(model[3].bias, "data", torch.randn(4)),
        lambda: view[0].fill(1),
        lambda: model.load_state_dict(mlp().state_dict()),
    ):
        change()
        torch.testing.assert_close(run(x), model(x))


def test_a_weight_that_keeps_changing_is_read_live(sessions):
    model, (x,) = mlp(), tensors((3, 8))
    run, started = compiled(model, frozen_weights=True), []
    for _ in range(6):
        model[0].weight.data.add_(0.1)
        torch.testing.assert_close(run(x), model(x))
        started.append(len(sessions))
    assert started[0] < started[3] == started[5] and len(sessions[-1]()._inputs) > 1
    torch.testing.assert_close(run(x), model(x))
    assert len(sessions[-1]()._inputs) == 1


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16))
        self.gate, self.head = nn.Conv2d(16, 16, 1), nn.Sequential(nn.Conv2d(16, 5, 1), nn.BatchNorm2d(5))

    def forward(self, x):
        x = self.stem(x)
        x = (self.body(x) + x).relu()
        return x, self.head(self.gate(x.mean((2, 3), keepdim=True)) + x)


def test_frozen_convolutions_through_fg_compile_at_two_sizes():
    model = Residual().requires_grad_(False)
    model(torch.randn(4, 3, 9, 9) * 3 + 1)  # It gives the batch norms statistics.
    offload = fg.Offload(fg.delegates.OnnxRuntime(frozen_weights=True), require_full=True)
    run = fg.compile(model.eval(), fg.Backend(offload=offload))
    for x in tensors((2, 3, 9, 9), (3, 3, 12, 12), (3, 3, 14, 14)):
        x[0, 0, 0, 0] = torch.nan
        torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4, equal_nan=True)
        model.body[2].running_var.data.mul_(2)


def test_frozen_weights_are_embedded_once_and_freed_with_the_model(sessions):
    model, (x,) = mlp(), tensors((3, 8))
    run = compiled(model, frozen_weights=True)
    for _ in range(3):
        run(x)
    assert sum(each() is not None for each in sessions) == 1
    assert len(sessions[-1]()._inputs) == 1
    del model, run
    gc.collect()
    assert sessions[-1]() is None


def test_a_converted_model_comes_from_the_cache(tmp_path, monkeypatch):
    (x,) = tensors((3, 8))
    compiled(mlp(), cache=tmp_path)(x)
    torch.compiler.reset()
    monkeypatch.setattr(support, "to_model", None)
    other = mlp()
    torch.testing.assert_close(compiled(other, cache=tmp_path)(x), other(x))


def test_a_contiguous_input_is_not_copied(monkeypatch):
    addresses, bind = [], onnxruntime.IOBinding.bind_input
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_input", lambda *args: addresses.append(args[-1]) or bind(*args))
    (x,) = tensors((3, 8))
    compiled(torch.exp)(x)
    assert addresses == [x.data_ptr()]


def test_results_are_ordinary_tensors():
    run, (x, y) = compiled(lambda x: (x.exp(), x > 0)), tensors(8, 8)
    first, mask = run(x)
    run(y)[0].zero_()
    assert torch.equal(first.add_(0), run(x)[0]) and torch.equal(mask, x > 0)


def test_threads_get_their_own_results():
    model, inputs = mlp(), tensors(*[(3, 8)] * 200)
    run = compiled(model)
    run(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, inputs)), list(map(model, inputs)))


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_padded_batches_agree_at_every_size(model_type):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=50, num_key_value_heads=2, **sizes)
    model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)

    def program(ids, mask):
        return model(ids, attention_mask=mask, use_cache=False).last_hidden_state

    left, right = torch.ones(2, 7, dtype=torch.int64), torch.ones(3, 9, dtype=torch.int64)
    left[0, :3] = right[1, -4:] = 0
    calls = [(torch.randint(50, mask.shape), mask) for mask in (left, right)]
    watch = offloaded(program, *calls, delegate=fg.delegates.OnnxRuntime(), dynamic=True)
    assert watch.graphs == 1 and coverage(watch.blocks) == 1


def test_an_index_out_of_range_raises_and_prints_nothing(capfd):
    run = compiled(nn.Embedding(4, 2).requires_grad_(False))
    with pytest.raises(Exception, match="out of data bounds"):
        run(torch.tensor([4]))
    assert run(torch.tensor([3])).shape == (1, 2)
    assert capfd.readouterr() == ("", "")
