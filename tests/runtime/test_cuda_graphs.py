"""Without a GPU, a recording is imitated: it reads the tensors that it was recorded with and reuses its outputs."""

import pytest
import torch
from tiny import Transformer, ids
from watching import agrees, barrier, ops

import fxgraft as fg
from fxgraft.runtime import cuda_graphs

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


@pytest.fixture
def replays(monkeypatch):
    replays, real = [], cuda_graphs._recorder

    def imitated(call):
        outputs = []

        def replay():
            results = call()
            if not outputs:
                outputs.extend(results)
            for kept, result in zip(outputs, results, strict=True):
                kept.copy_(result)

        return replay, outputs

    def recorder(device):
        record = real(device) if GPU else imitated

        def counted(call):
            replay, outputs = record(call)
            return lambda: replays.append(replay) or replay(), outputs

        return counted

    monkeypatch.setattr(cuda_graphs, "_recorder", recorder)
    if not GPU:
        monkeypatch.setattr(cuda_graphs, "_only_gpu", lambda piece: torch.device("cpu"))
    with torch.device(DEVICE), torch.no_grad():
        yield replays


def graphed(function, **options):
    return torch.compile(function, backend=fg.Backend(compiler="eager", cuda_graphs=True, **options), dynamic=True)


def test_inputs_that_move_are_copied_and_kept_outputs_stay(replays):
    fast, inputs = graphed(lambda x: x.sin() + 1), [torch.randn(5) for _ in range(4)]
    outputs = [fast(each) for each in inputs]
    torch.testing.assert_close(outputs, [each.sin() + 1 for each in inputs])
    assert (len(replays), len(set(replays))) == (3, 1)


def test_each_size_has_its_own_recording(replays):
    fast = graphed(lambda x: x * len(x))
    for size in (3, 4, 3, 4, 3, 4):
        assert fast(torch.ones(size)).tolist() == [size] * size
    assert (len(replays), len(set(replays))) == (4, 2)


def test_a_written_input_is_written_where_it_lies(replays):
    fast, caches = graphed(lambda cache, x: cache.add_(x).sum()), [torch.zeros(3), torch.zeros(3)]
    for index in (0, 0, 0, 1, 0, 1):
        fast(caches[index], torch.ones(3))
    assert [each.tolist() for each in caches] == [[4] * 3, [2] * 3]
    assert len(replays) == 5


def test_an_op_that_is_split_at_runs_between_replays(replays):
    calls = [(torch.randn(4),) for _ in range(3)]
    agrees(lambda x: barrier(x.sin()).cos(), *calls, cuda_graphs=True, split_at=[ops.barrier])
    assert (len(replays), len(set(replays))) == (4, 2)


def test_shared_layers_keep_their_own_live_weights(replays):
    model = Transformer(layers=4)
    fast = graphed(model)
    for step in range(5):
        model.layers[1].out.weight.data = model.layers[1].out.weight * 2 if step == 3 else model.layers[1].out.weight
        model.layers[2].out.weight.mul_(1.5)
        args = ids()
        torch.testing.assert_close(fast(*args), model(*args), rtol=1e-3, atol=1e-3)
    assert replays


@pytest.mark.skipif(GPU, reason="is about a machine without a GPU")
def test_a_cpu_piece_runs_as_it_is():
    agrees(lambda x: x.sin(), *[(torch.randn(3),)] * 3, cuda_graphs=True)
