"""Without a GPU, a recording is imitated: it knows its inputs by address alone, and reuses its outputs."""

import ctypes
import threading
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from tiny import Transformer, ids
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from watching import agrees, barrier, ops

import fxgraft as fg
from fxgraft._torch import fakes, storages
from fxgraft.ops.write_watch import WatchGroup, WriteWatch
from fxgraft.runtime import cuda_graphs, recordings

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
without_gpu = pytest.mark.skipif(GPU, reason="imitates a GPU")


class Imitated:
    def __init__(self):
        self.lock, self.capturing, self.replaying = threading.Lock(), False, False

    def is_capturing(self):
        return self.capturing

    def wait_for_last_replay(self):
        pass

    def record(self, code, inputs):
        raw, outputs = [by_address(arg) if isinstance(arg, Tensor) else arg for arg in inputs], []

        def replay():
            self.replaying = True
            results = code(*raw)
            self.replaying = False
            outputs.extend(() if outputs else results)
            for kept, result in zip(outputs, results, strict=True):
                kept.data.copy_(result)

        return replay, outputs


def by_address(tensor):
    size = fakes.span(tensor.shape, tensor.stride()) * tensor.itemsize
    memory = (ctypes.c_char * size).from_address(storages.address_for_reading(tensor))
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


@pytest.fixture
def recorder(monkeypatch):
    recorder = Imitated()
    if not GPU:
        monkeypatch.setattr(recordings, "recorder_for", lambda device: recorder)
        monkeypatch.setattr(cuda_graphs, "gpu_of", lambda graph: DEVICE)
    return recorder


@pytest.fixture
def counts(recorder, monkeypatch):
    monkeypatch.setattr(recordings, "counts", Counter())
    torch.set_default_device(DEVICE if GPU else None)
    with torch.no_grad():
        yield recordings.counts
    torch.set_default_device(None)


def graphed(function, *passes, dynamic=False):
    backend = fg.Backend(passes, compiler="eager", cuda_graphs=True, tune=False)
    return torch.compile(function, backend=backend, dynamic=dynamic)


def test_inputs_are_copied_and_kept_outputs_stay(counts):
    fast, inputs = graphed(lambda x: x.sin() + 1), [torch.randn(5, 1).expand(5, 3) for _ in range(4)]
    torch.testing.assert_close(list(map(fast, inputs)), [x.sin() + 1 for x in inputs])
    assert counts == {"recordings": 1, "replays": 3}


def test_each_size_has_its_own_recording(counts):
    fast = graphed(lambda x: x * len(x), dynamic=True)
    for size in (3, 4, 3, 4, 3, 4):
        assert fast(torch.ones(size)).tolist() == [size] * size
    assert counts == {"recordings": 2, "replays": 4}


def test_every_request_replays_on_its_own_cache(counts, monkeypatch):
    monkeypatch.setattr(recordings, "MOST_RECORDINGS", 3)
    fast, caches = graphed(lambda cache, x: cache[1:].add_(x).sum()), [torch.zeros(4) for _ in range(10)]
    for cache in caches:
        assert [fast(cache, torch.ones(3)).item() for _ in range(4)] == [3, 6, 9, 12]
    assert counts == {"recordings": 10, "replays": 30}
    for cache in caches[-1], caches[0]:
        fast(cache, torch.ones(3))
        assert cache.tolist() == [0, 5, 5, 5]
    assert counts["replays"] == 31, "the oldest recording has made room"


def test_an_op_that_is_split_at_runs_between_replays(counts):
    calls = [(torch.randn(4),) for _ in range(3)]
    agrees(lambda x: barrier(x.sin()).cos(), *calls, cuda_graphs=True, split_at=[ops.barrier])
    assert counts == {"recordings": 2, "replays": 4}


def test_a_write_between_replays_reaches_the_base_of_a_view(counts):
    @fg.op("cuda_graphs_test::double_", mutates=("x",))
    def double_(x: Tensor) -> None:
        x.mul_(2)

    def program(cache, x):
        made = x.sin() + cache.add_(1)
        double_(made[1:])
        double_(cache[:2])
        return made.cos() + cache

    fast = torch.compile(program, backend=fg.Backend(compiler="eager", cuda_graphs=True, split_at=[double_]))
    caches = torch.zeros(4), torch.zeros(4)
    for x in torch.randn(4, 4):
        torch.testing.assert_close(fast(caches[0], x), program(caches[1], x))
        torch.testing.assert_close(*caches)
    assert counts["replays"] >= 3


def test_all_layers_are_one_graph_with_live_weights(counts):
    model = Transformer(layers=4)
    fast = graphed(model)
    for step in range(6):
        if step == 3:
            model.layers[1].out.weight.data = model.layers[1].out.weight * 2
        model.layers[2].out.weight.mul_(1.5)
        args = ids()
        torch.testing.assert_close(fast(*args), model(*args), rtol=1e-3, atol=1e-3)
    assert counts == {"recordings": 2, "replays": 4}


def test_two_forwards_before_one_backward(counts):
    model = Transformer(layers=1)
    fast = graphed(model)
    for _ in range(3):
        batches = ids(), ids()
        with torch.enable_grad():
            losses = [sum(run(*batch).sin().sum() for batch in batches) for run in (fast, model)]
        gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert counts == {"recordings": 2, "replays": 10}


def test_a_prepared_weight_is_made_again_after_a_write_even_by_a_replay(counts):
    made = []

    @fg.prepare
    def transposed(weight):
        made.append(weight.shape)
        return weight.T.contiguous()

    rule = fg.Rule(fg.patterns.linear, lambda x, weight, bias: x @ transposed(weight) + bias)
    model = torch.nn.Linear(128, 128)
    fast = graphed(model, rule)
    decay = graphed(lambda: model.weight.mul_(0.5).sum())
    fast(torch.randn(2, 128))
    for change in [decay] * 4 + [lambda: model.weight.data.add_(0.1)]:
        change()
        before = len(made), counts["replays"]
        for x in torch.randn(3, 2, 128):
            torch.testing.assert_close(fast(x), model(x), rtol=1e-3, atol=1e-3)
        assert len(made) == before[0] + 1 and counts["replays"] >= before[1] + 2


def test_a_warm_start_replays(counts, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    inputs = [torch.randn(rows, 4) for rows in (2, 2, 2, 3, 3)]
    torch.set_default_device(None)
    for is_warm in False, True:
        counts.clear()
        fast = fg.compile(model, fg.Backend(cuda_graphs=True, cache=tmp_path))
        torch.testing.assert_close(list(map(fast, inputs)), list(map(model, inputs)))
        assert {start.warm for start in fg.starts(fast)} == {is_warm}
        assert counts == {"recordings": 2, "replays": 3}


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def generate(self, *args, **kwargs):
        return self.inner.generate(*args, **kwargs)


@pytest.mark.parametrize("wrapped", [False, True])
def test_generate_replays_its_decode_steps_where_transformers_would(counts, tiny_llama, wrapped):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).to(DEVICE)
    fast = fg.compile(Wrapper(model) if wrapped else model, fg.Backend(compiler="eager", tune=False))
    prompt = torch.randint(3, 128, (1, 5))
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(prompt, disable_compile=True, **options)
    for mode, replays in ("default", 0), ("reduce-overhead", 3):
        config = transformers.CompileConfig(mode=mode)
        config._compile_all_devices = True
        assert torch.equal(fast.generate(prompt, compile_config=config, **options), expected)
        assert counts["replays"] == replays
    assert len(fg.starts(fast)) == 2


@without_gpu
def test_a_failed_capture_is_told_once_and_the_call_goes_on(counts, recorder, warned):
    def refuse(code, inputs):
        raise RuntimeError("operation not permitted when stream is capturing")

    recorder.record = refuse
    agrees(lambda x: x.sin(), *[(torch.randn(3),)] * 5, cuda_graphs=True)
    assert counts == {"failures": 1}
    assert len(warned) == 1 and "not permitted" in warned[0]


@without_gpu
def test_nothing_is_replayed_inside_a_callers_capture(counts, recorder):
    fast = graphed(lambda x: x.sin())
    for recorder.capturing in (False, False, True):
        torch.testing.assert_close(fast(torch.ones(3)), torch.ones(3).sin())
    assert counts["replays"] == 1


@without_gpu
def test_a_check_replays_and_blames_an_op_that_a_replay_gets_wrong(counts, recorder):
    @fg.op("cuda_graphs_test::on_host")
    def on_host(x: Tensor) -> Tensor:
        return x * 3 if recorder.replaying else x * 2

    def program(cache, x):
        return on_host(cache.add_(x)).sin()

    def checked(**options):
        backend = fg.Backend(compiler="eager", cuda_graphs=True, **options)
        return fg.check(program, (torch.zeros(3), torch.ones(3)), backend=backend)

    checked(split_at=[on_host]).assert_ok()
    assert counts["replays"] >= 2
    assert checked().blame.name == "CUDA graph"


def test_a_check_does_not_blame_a_replay_for_what_a_lossy_rule_loses(counts):
    rule = fg.Rule(lambda x: x.sin(), lambda x: x.sin() * 1.01, tolerance=0.03)
    backend = fg.Backend([rule], compiler="eager", cuda_graphs=True)
    fg.check(lambda x: x.sin() * 2, (torch.randn(64),), backend=backend).assert_ok()
    assert counts["replays"]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.sin(), None),
        (lambda x: x.cpu(), "has a tensor on cpu"),
        (lambda x: torch.ops.aten.nonzero(x), "needs the host"),
        (lambda x: torch.ops.aten.index_put(x, [x > 0], x.sum()), "needs the host"),
        (lambda x: torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True, 0.0), None),
        (lambda x: torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True, 0.1), "its seed"),
    ],
)
def test_what_cannot_be_captured_is_named(function, reason):
    with fakes.new_mode():
        x = torch.empty(1, 2, 8, 8, device="cuda")
    obstacle = cuda_graphs.obstacle_in(make_fx(function, tracing_mode="fake")(x), "recordings")
    assert obstacle is None if reason is None else reason in obstacle


@without_gpu
def test_a_cpu_piece_runs_as_it_is():
    agrees(lambda x: x.sin(), *[(torch.randn(3),)] * 3, cuda_graphs=True)


@pytest.fixture
def in_trees(recorder, monkeypatch):
    """Stand in for the tree of a GPU, and note what torch's code above it hands on."""
    from torch._inductor import cudagraph_trees

    seen = []

    def cudagraphify(model, inputs, static, **told):
        assert len(told["placeholders"]) == len(inputs)
        copied = [tuple(arg.shape) for at, arg in enumerate(inputs) if at not in static]
        seen.append(told | {"static": list(static), "copied": copied})
        outputs = model(inputs)
        assert not inputs and len(outputs) == len(told["stack_traces"])
        return model, outputs

    monkeypatch.setattr(cudagraph_trees, "cudagraphify", cudagraphify)
    return seen


def reducing_overhead(function):
    return torch.compile(function, backend=fg.Backend((), compiler="eager", tune=False), mode="reduce-overhead")


@without_gpu
def test_reduce_overhead_copies_no_weight_and_records_the_write_of_a_cache(in_trees):
    model, cache = Transformer(layers=4), torch.zeros(2, 7, 50)
    torch._dynamo.mark_static_address(cache)
    fast, args = reducing_overhead(lambda tokens, cache: cache.add_(model(tokens)).sum()), ids()
    with torch.no_grad():
        for step in 1, 2:
            torch.testing.assert_close(fast(*args, cache), step * model(*args).sum(), rtol=1e-3, atol=1e-3)
    (told,) = in_trees
    assert told["is_inference"] and told["copied"] == [(2, 7)]
    assert len(told["mutated_input_idxs"]) == 1 and set(told["mutated_input_idxs"]) < set(told["static"])


@without_gpu
def test_reduce_overhead_tells_forward_from_backward(in_trees):
    model = Transformer(layers=1)
    reducing_overhead(model)(*ids()).sum().backward()
    assert [(told["is_inference"], told["is_backward"]) for told in in_trees] == [(False, False), (False, True)]
    assert len(in_trees[0]["static"]) == len(list(model.parameters())) and in_trees[1]["static"]


@without_gpu
def test_a_weight_that_a_tree_writes_is_seen_to_change(recorder, monkeypatch):
    def cudagraphify(model, inputs, static, **told):
        raw = list(map(by_address, inputs))
        return lambda inputs: model(list(raw)), model(list(raw))

    monkeypatch.setattr("torch._inductor.cudagraph_trees.cudagraphify", cudagraphify)
    weight = torch.nn.Parameter(torch.ones(128, 128), requires_grad=False)
    decay = reducing_overhead(lambda: weight.mul_(0.5).sum())
    for _ in range(2):
        decay()
    watch = WriteWatch(weight)
    watches = WatchGroup([(0, watch)], [weight])
    assert watches.is_unchanged([weight]) and not watch.is_slow
    decay()
    assert not watches.is_unchanged([weight])


@without_gpu
def test_code_in_the_trees_is_not_stored(in_trees, tmp_path):
    backend = fg.Backend(compiler="eager", cache=tmp_path, inductor_config={"triton.cudagraphs": True})
    fast = fg.compile(lambda x: F.gelu(x) + 1, backend)
    fast(torch.ones(3))
    assert in_trees and "cuda_graphs=True" in fg.starts(fast)[0].not_stored
