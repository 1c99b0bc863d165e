import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from watching import Watch

import fxgraft as fg

transformers = pytest.importorskip("transformers")

LAYERS, LONGEST, NEW = 2, 12, 3
written_at = set()


@fg.op("generation::attend", mutates=("keys", "values"), fake=lambda query, *rest: query.new_empty(query.shape))
def attend(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, at: Tensor, mask: Tensor) -> Tensor:
    written_at.update((keys.data_ptr(), values.data_ptr()))
    keys[:, :, at], values[:, :, at] = key, value
    return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True).contiguous()


class WrittenByAttention(transformers.StaticLayer):
    def update(self, key, value, *args, **kwargs):
        at = self.cumulative_length + torch.arange(key.shape[2])
        self.cumulative_length.add_(key.shape[2])
        return (key, self.keys, at), (value, self.values)


def own_attention(module, query, key, value, mask, **kwargs):
    return attend(query, key[0], value[0], key[1], value[1], key[2], mask).transpose(1, 2), None


def full_mask(**given):
    return transformers.masking_utils.sdpa_mask(**given | {"allow_is_causal_skip": False})


transformers.AttentionInterface.register("generation_test", own_attention)
transformers.AttentionMaskInterface.register("generation_test", full_mask)


@pytest.fixture
def model():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": None}
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS, initializer_range=0.3, **sizes, **tokens)
    return transformers.LlamaForCausalLM(config).eval()


def prompt(*lengths):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(1, 64, mask.shape) * mask, "attention_mask": mask.long()}


def static_cache(batch, layer=transformers.StaticLayer):
    cache = transformers.Cache(layers=[layer(LONGEST + NEW) for _ in range(LAYERS)])
    cache.early_initialization(batch, 2, 8, torch.float32, "cpu")
    return cache


CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters else "past_key_values"


def generate(model, inputs, **options):
    options = {CACHE if name == "cache" else name: each for name, each in options.items()}
    return model.generate(**inputs, max_new_tokens=NEW, do_sample=False, **options).tolist()


def watched(**options):
    watch = Watch()
    return watch, fg.Backend(compiler="eager", tune=False, **options).replace(observer=watch)


def named(batch):
    tokens = fg.Dim("tokens", 1, LONGEST)
    return {
        "input_ids": {0: batch, 1: tokens},
        "position_ids": {0: batch, 1: tokens},
        "attention_mask": {0: batch, 2: tokens},
        f"{CACHE}.layers.*.keys": {0: batch},
        f"{CACHE}.layers.*.values": {0: batch},
    }


def test_after_a_warm_up_no_prompt_compiles(model):
    watch, backend = watched()
    fast = fg.compile(model, backend, dynamic=named(fg.Dim("batch", 2, 4)))
    fg.warm_up(
        fast, lambda batch, tokens: generate(fast, prompt(1, *[tokens] * (batch - 1)), cache=static_cache(batch))
    )
    graphs = watch.graphs
    for lengths in [(3, 1), (5, 2, 9), (4, LONGEST), (1, 2, 3, 4)]:
        inputs = prompt(*lengths)
        assert generate(fast, inputs, cache=static_cache(len(lengths))) == generate(model, inputs)
    assert watch.graphs == graphs == len(fg.starts(fast)) <= 3
    assert {each.layers["LlamaDecoderLayer"].traced for each in fg.starts(fast)} == {1}


def test_an_op_that_writes_the_cache_stays_outside_and_gets_no_copy(model):
    inputs = prompt(6, 3)
    expected, cache = generate(model, inputs), static_cache(2, WrittenByAttention)
    model.set_attn_implementation("generation_test")
    watch, backend = watched(split_at=[attend])
    written_at.clear()
    assert generate(fg.compile(model, backend), inputs, cache=cache) == expected
    assert written_at == {each.data_ptr() for layer in cache.layers for each in (layer.keys, layer.values)}
    decode = [each for each in watch.pieces if each.call.graph is watch.pieces[-1].call.graph]
    assert len(decode) > LAYERS
    assert len({each.key for each in decode}) <= 5
    assert not any(fg.graph.find(each.graph, attend) for each in decode)


REQUESTS = [
    ((5, 3), {}),
    ((7, 7, 7), {}),
    ((4,), {"num_beams": 3}),
    ((8, 2), {"num_beams": 2}),
    ((11,), {"do_sample": True}),
    ((2, 6), {"do_sample": True, "num_return_sequences": 2}),
]


def assert_same_text(fast, model, lengths, **options):
    inputs, texts = prompt(*lengths), []
    for each in (fast, model):
        torch.manual_seed(1)
        texts.append(each.generate(**inputs, max_new_tokens=NEW, **options).tolist())
    assert texts[0] == texts[1]


def test_any_mix_of_requests_needs_four_graphs_and_a_new_length_none(model):
    fast = fg.compile(model, fg.Backend(compiler="eager"))
    for length in (6, 9, 2):
        assert_same_text(fast, model, [length])
        assert len(fg.starts(fast)) == 2
    for lengths, options in REQUESTS:
        assert_same_text(fast, model, lengths, **options)
    assert [start.layers["LlamaDecoderLayer"].traced for start in fg.starts(fast)] == [1] * 4
    again = fg.compile(model, fg.Backend(compiler="eager"))
    for lengths, options in reversed(REQUESTS):
        assert_same_text(again, model, lengths, **options)
    assert [start.warm for start in fg.starts(again)] == [True] * 4


def compile_config(backend):
    config = transformers.CompileConfig(backend=backend)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def test_transformers_compiles_the_decode_step_with_the_backend(model):
    watch, backend = watched()
    inputs = prompt(6, 3)
    assert generate(model, inputs, **compile_config(backend)) == generate(model, inputs)
    assert watch.graphs == 1
    assert watch.unique <= 5


def test_transformers_does_not_put_another_backend_around_a_compiled_model(model):
    (watch, backend), (other_watch, other) = watched(), watched()
    inputs, fast = prompt(4), fg.compile(model, backend, dynamic=False)
    assert generate(fast, inputs, **compile_config(other)) == generate(model, inputs)
    assert (watch.graphs, other_watch.graphs) == (2, 0)


def test_an_encoder_and_a_wrappers_inner_model_run_compiled():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"vocab_size": 64, "eos_token_id": None, "forced_eos_token_id": None}
    config = transformers.BartConfig(d_model=16, init_std=0.5, **sizes, **tokens)

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.BartForConditionalGeneration(config).eval()

        def generate(self, **given):
            return self.inner.generate(**given)

    model = Wrapper()
    fast = fg.compile(model, fg.Backend(compiler="eager", tune=False, cache=False))
    for lengths in [(5, 3), (2, 7, 4)]:
        assert_same_text(fast, model, lengths)
    assert [start.part for start in fg.starts(fast)] == ["inner.model.encoder", "inner", "inner"]
    assert [start.layers["BartDecoderLayer"].reused for start in fg.starts(fast)[1:]] == [1, 1]
