"""`fg.prepare` and `fg.release_weights`, as a kernel's author uses them."""

import copy
import gc
import weakref

import pytest
import tiny
import torch
from processes import cold_then_warm
from torch import nn
from watching import Watch

import fxgraft as fg
from fxgraft._torch import fakes
from fxgraft.ops import prepared_values

calls, results = [], []


@pytest.fixture(autouse=True)
def _no_grad():
    calls.clear()
    results.clear()
    with torch.no_grad():
        yield


@fg.prepare(fake=lambda weight: weight.new_empty(weight.shape[::-1]))
def turned(weight):
    calls.append(weight.shape)
    result = torch.from_numpy(weight.numpy().T.copy())
    results.append(weakref.ref(result.untyped_storage()))
    return result


RULE = fg.Rule(fg.patterns.linear, lambda x, weight, bias: x @ turned(weight) + (0 if bias is None else bias))


def backend(**options):
    return fg.Backend([RULE], **{"compiler": "eager", "cache": False, "tune": False, **options})


def layers():
    return nn.Sequential(nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96))


@pytest.mark.parametrize("route", ["default", "eager", "function", "torch.compile"])
def test_each_weight_is_prepared_once_for_all_sizes(route):
    model = tiny.Transformer(layers=2).eval()
    fast = {
        "default": lambda: fg.compile(model, fg.Backend([RULE])),
        "eager": lambda: fg.compile(model, backend()),
        "function": lambda: fg.compile(model, backend(compiler=lambda module, inputs: module.forward)),
        "torch.compile": lambda: torch.compile(model, backend=backend()),
    }[route]()
    for length in (7, 7) if route == "function" else (7, 7, 9):
        ids = tiny.ids(length)
        torch.testing.assert_close(fast(*ids), model(*ids))
    assert len(calls) == 9


def step(model):
    model[0].weight.grad = torch.ones(96, 96)
    torch.optim.AdamW([model[0].weight], lr=0.1, fused=True).step()


def through_numpy(model):
    model[0].weight.detach().numpy()[0] = 1


CHANGES = {
    "add_": lambda model: model[0].weight.add_(0.1),
    "data": lambda model: model[0].weight.data[3].add_(0.1),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(96, 96) / 10),
    "new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(96, 96) / 10)),
    "load_state_dict": lambda model: model[0].load_state_dict(nn.Linear(96, 96).state_dict()),
    "to": lambda model: model[0].to(torch.bfloat16).to(torch.float32),
    "optimiser": step,
    "merge": lambda model: model[0].weight.data.addmm_(torch.randn(96, 2), torch.randn(2, 96), alpha=0.05),
    "numpy": through_numpy,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_weight_alone_is_prepared_again(change):
    model, x = layers(), torch.randn(3, 96)
    fast = fg.compile(model, backend())
    fast(x)
    change(model)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
    assert (len(calls), len(fg.starts(fast))) == (3, 1)


@pytest.mark.parametrize("alias", [lambda weight: weight.detach().numpy(), lambda weight: weight.data[:]])
def test_a_write_through_an_earlier_alias_is_seen(alias):
    model, x = layers(), torch.randn(3, 96)
    fast, view = fg.compile(model, backend()), alias(model[0].weight)
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
        view[5] += 0.1


@pytest.mark.parametrize("cause", ["writes", "pointers", "holder"])
def test_a_weight_is_compared_with_a_copy_only_while_the_cause_lasts(cause):
    model, x = layers(), torch.randn(3, 96)
    fast, weight = fg.compile(model, backend()), model[0].weight
    kept = model.state_dict() if cause == "holder" else None
    for _ in range(5):
        fast(x)
        weight.data.neg_() if cause == "writes" else weight.data_ptr()
    fast(x)
    (entry,), prepared = prepared_values.made_from([fakes.storage_address(weight)]), len(calls)
    assert entry.watches[0].is_slow == (cause != "writes")
    del kept
    for _ in range(32):
        fast(x)
    assert (entry.watches[0].is_slow, len(calls)) == (False, prepared)
    weight.data.neg_()
    torch.testing.assert_close(fast(x), model(x))


def test_weights_that_transformers_maps_from_a_file_are_live(tiny_llama):
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(tiny_llama)
    fast, ids = fg.compile(model, backend()), torch.arange(3, 8)[None]
    for prepared in (15, 16):
        torch.testing.assert_close(*(side(ids, use_cache=False).logits for side in (fast, model)))
        assert len(calls) == prepared
        model.lm_head.weight.data.neg_()


def test_tied_weights_are_prepared_once_and_values_go_with_the_model():
    model = layers()
    model[2].weight = model[0].weight
    fast = fg.compile(model, backend())
    fast(torch.randn(3, 96))
    assert len(calls) == 1
    assert results[0]() is not None
    del model, fast
    gc.collect()
    assert results[0]() is None


def test_a_site_whose_argument_is_no_weight_is_refused():
    watch, x, other = Watch(), torch.randn(3, 8), torch.randn(8, 8)
    fast = torch.compile(
        lambda x, other: nn.functional.linear(x, other.sin()), backend=backend().replace(observer=watch)
    )
    torch.testing.assert_close(fast(x, other), x @ other.sin().T)
    assert not watch.count
    assert "weights alone" in watch.reasons


def test_a_result_that_differs_from_its_fake_is_named():
    wrong = fg.prepare(lambda weight: weight.T.double(), fake=lambda weight: weight.T.contiguous())
    rule = fg.Rule(fg.patterns.linear, lambda x, weight, bias: x @ wrong(weight) + bias)
    with pytest.raises(RuntimeError, match=r"gave float64\[96, 96\], but its graph was compiled for float32"):
        fg.compile(layers(), fg.Backend([rule], compiler="eager"))(torch.randn(3, 96))


def test_training_follows_the_optimiser():
    model, losses = layers(), [[], []]
    with torch.enable_grad():
        for side, seen in zip([copy.deepcopy(model), fg.compile(model, backend())], losses, strict=True):
            optimiser = torch.optim.SGD(side.parameters(), lr=0.5)
            for _ in range(3):
                seen.append(side(torch.ones(3, 96)).square().mean())
                seen[-1].backward()
                optimiser.step()
    torch.testing.assert_close(*losses)


def test_the_check_blames_a_wrong_preparation():
    model, x = layers(), torch.randn(3, 96)
    assert fg.check(model, (x,), backend=backend()).ok
    unturned = fg.prepare(lambda weight: weight.clone())
    rule = fg.Rule(fg.patterns.linear, lambda x, weight, bias: x @ unturned(weight) + bias, name="unturned")
    with pytest.raises(AssertionError, match="unturned"):
        fg.check(model, (x,), backend=fg.Backend([rule], compiler="eager")).assert_ok()


def test_released_weights_are_freed_and_only_the_compiled_model_runs():
    model = tiny.Transformer(layers=2, width=64).eval()
    original, fast = copy.deepcopy(model), fg.compile(model, fg.Backend(fg.int8_rules()))
    with pytest.raises(ValueError, match="Call the compiled model before"):
        fg.release_weights(fast)
    before = fast(*(ids := tiny.ids()))
    linear = sum(module.weight.nbytes for module in model.modules() if isinstance(module, nn.Linear))
    assert fg.release_weights(fast) == linear
    assert torch.equal(fast(*ids), before)
    longer = tiny.ids(11)
    torch.testing.assert_close(fast(*longer), original(*longer), atol=0.05, rtol=0)
    for use in (lambda: model(*ids), model.state_dict, lambda: model.head.weight.data):
        with pytest.raises(RuntimeError, match="release_weights has freed"):
            use()


def test_a_weight_that_the_graph_also_reads_is_not_released():
    model = tiny.Transformer(layers=0, width=64).eval()
    model.head.weight = model.embedding.weight
    fast = fg.compile(model, backend())
    fast(*tiny.ids())
    assert fg.release_weights(fast) == 0


def test_a_weight_that_has_changed_since_the_last_call_is_released_as_it_is_now():
    model, x = layers(), torch.randn(3, 96)
    fast = fg.compile(model, backend())
    fast(x)
    model.load_state_dict(layers().state_dict())
    expected = model(x)
    assert fg.release_weights(fast) == 2 * 96 * 96 * 4
    torch.testing.assert_close(fast(x), expected)


def test_a_weight_whose_memory_another_tensor_holds_is_not_released():
    model, x = layers(), torch.randn(3, 96)
    fast, kept = fg.compile(model, backend()), model[0].state_dict()
    fast(x)
    assert fg.release_weights(fast) == 96 * 96 * 4
    assert torch.equal(kept["weight"], model[0].weight)


def test_nothing_is_released_where_code_outside_the_graphs_could_read_it():
    model = layers()
    model[1].register_forward_hook(torch.compiler.disable(lambda module, args, y: y + model[0].weight.sum()))
    fast = fg.compile(model, backend())
    fast(torch.randn(3, 96))
    with pytest.raises(ValueError, match="there is a graph break at"):
        fg.release_weights(fast)


def test_a_released_weight_is_not_prepared_in_another_way():
    model, x = layers(), torch.randn(3, 96)
    fast = fg.compile(model, fg.Backend(fg.int8_rules(), compiler="eager", cache=False, tune=False))
    fast(x)
    fg.release_weights(fast)
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="release_weights has freed"):
        fast(x)


SCRIPT = """
import torch, fxgraft as fg
@fg.prepare(fake=lambda weight: weight.new_empty(weight.shape[::-1]))
def turned(weight):
    print("prepared", end=" ")
    return weight.T.contiguous()
rule = fg.Rule(fg.patterns.linear, lambda x, weight, bias: x @ turned(weight) + bias)
model, x = torch.nn.Linear(96, 80), torch.randn(3, 96)
fast = fg.compile(model, fg.Backend([rule]))
with torch.no_grad():
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
print(fg.starts(fast)[0].warm)
"""


def test_a_second_process_prepares_its_own_weights(tmp_path):
    assert cold_then_warm(tmp_path, SCRIPT) == ["prepared False", "prepared True"]


class Breaks(nn.Linear):
    def forward(self, x):
        if x.dim() == 1:
            torch._dynamo.graph_break()
        return super().forward(x)


def test_no_call_runs_eagerly_after_a_release():
    fast = fg.compile(Breaks(96, 96), backend(), dynamic=False)
    before = fast(x := torch.randn(3, 96))
    assert fg.release_weights(fast)
    with pytest.raises(RuntimeError, match=r"would run eagerly, but fg\.release_weights"):
        fast(torch.randn(96))
    with torch._dynamo.config.patch(recompile_limit=1), pytest.raises(RuntimeError, match="would run eagerly"):
        fast(torch.randn(2, 5, 96))
    assert torch.equal(fast(x), before)
