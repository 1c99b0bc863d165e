"""A decode step and a generation beside llama.cpp's, in turns in one process, with every result checked first.

It needs `pip install gguf llama-cpp-python --no-binary llama-cpp-python`, which builds llama.cpp for this CPU. A build
for any CPU takes several times as long for a step.
"""

import argparse
import functools
import statistics
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy
import torch
import transformers

import fxgraft as fg
from fxgraft.cli.bench.results import error, generation_error

FORMATS = {
    "float32": (gguf.GGMLQuantizationType.F32, torch.float32, 0.01),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, torch.bfloat16, 0.15),
    "int8": (gguf.GGMLQuantizationType.Q8_0, torch.float32, 0.3),
}
"""The type of llama.cpp's matrices, our model's dtype, and how far logits may be from eager's in float32."""
TEXT = "The town lies where two rivers meet, and its old bridge has carried carts, trains and tourists in turn. "


def write_gguf(model, kind, path):
    """Save a Llama's weights for llama.cpp. It gets token ids, so it needs no vocabulary."""
    config, partial = model.config, path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        own = kind if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weight.detach().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)


class LlamaCpp:
    def __init__(self, path, length, flash):
        threads = dict.fromkeys(["n_threads", "n_threads_batch"], torch.get_num_threads())
        self._llama = llama_cpp.Llama(str(path), n_ctx=length, flash_attn=flash, verbose=False, **threads)

    def begin(self, prompt):
        self._llama.reset()
        return self.step(*prompt)

    def step(self, *tokens):
        self._llama.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
        return torch.tensor(numpy.ctypeslib.as_array(logits, [self._llama.n_vocab()]))

    def generate(self, prompt, count, keep):
        logits = [self.begin(prompt)]
        while len(logits) < count:
            logits.append(self.step(int(logits[-1].numpy().argmax())))
        return logits if keep else None


class Transformers:
    """Runs a model, compiled or not, with a static cache of `length`, or with None the cache that grows."""

    def __init__(self, model, length):
        self._model, self._length = model, length

    def begin(self, prompt):
        config, length = self._model.config, self._length
        self._cache = transformers.StaticCache(config, length) if length else transformers.DynamicCache(config=config)
        return self.step(*prompt)

    def step(self, *tokens):
        return self._model(torch.tensor([tokens]), cache=self._cache, use_cache=True, logits_to_keep=1).logits[0, -1]

    def generate(self, prompt, count, keep):
        ids = torch.tensor([prompt])
        options = {"min_new_tokens": count, "max_new_tokens": count, "attention_mask": torch.ones_like(ids)}
        options |= {"return_dict_in_generate": keep, "output_logits": keep}
        result = self._model.generate(ids, do_sample=False, cache_implementation=self._length and "static", **options)
        return [logits[0] for logits in result.logits] if keep else None


def seconds(call, *args):
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def wrongness(runner, prompt, tokens, expected):
    """Return the worst error of the logits, over the steps on eager's tokens and over a generation."""
    stepped = [runner.begin(prompt), *map(runner.step, tokens)]
    return max(error(stepped, expected), generation_error(runner.generate(prompt, len(expected), True), expected))


def compare(name, given, prompt):
    kind, dtype, tolerance = FORMATS[name]
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, given.model)
    model, length = load(dtype=torch.float32), len(prompt) + given.tokens
    path = given.gguf / f"{Path(given.model).name}-{kind.name}.gguf"
    if not path.exists():
        write_gguf(model, kind, path)
    expected = Transformers(model, None).generate(prompt, given.tokens, True)
    tokens = [int(logits.argmax()) for logits in expected[:-1]]
    model = model if dtype == torch.float32 else load(dtype=dtype)
    backend = fg.Backend([*fg.int8_rules(), *fg.default_rules()]) if name == "int8" else None
    runners = {
        "llama.cpp": LlamaCpp(path, length, flash=False),
        "llama.cpp, flash attention": LlamaCpp(path, length, flash=True),
        "eager": Transformers(model, None),
        "fxgraft": Transformers(fg.compile(model, backend), None),
        "fxgraft, static cache": Transformers(fg.compile(model, backend), length),
    }
    runners = {label: runner for label, runner in runners.items() if not label.startswith(tuple(given.skip))}
    errors = {label: wrongness(runner, prompt, tokens, expected) for label, runner in runners.items()}
    times = {label: ([], []) for label in runners if errors[label] <= tolerance}
    for _ in range(given.rounds):
        for label, (steps, generations) in times.items():
            runners[label].begin(prompt)
            steps += [seconds(runners[label].step, token) for token in tokens]
            generations.append(seconds(runners[label].generate, prompt, given.tokens, False))
    medians = {label: list(map(statistics.median, own)) for label, own in times.items()}
    best = min((step for label, (step, _) in medians.items() if label.startswith("llama.cpp")), default=numpy.nan)
    for label in runners:
        cells = "wrong, so not timed | | "
        if label in medians:
            step, generation = medians[label]
            cells = f"{step * 1e3:.2f} | {step / best:.2f} | {given.tokens / generation:.1f}"
        print(f"| {name} | {label} | {cells} | {errors[label]:.1g} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"Of {', '.join(FORMATS)}; by default all.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Llama with plain RoPE.")
    parser.add_argument("--gguf", type=Path, default=Path(__file__).parents[1] / "build" / "gguf", help="A folder.")
    parser.add_argument("--prompt", type=int, default=32, help="Its tokens.")
    parser.add_argument("--tokens", type=int, default=32, help="New tokens.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skip", action="append", default=[], help="Leave out the rows that begin so.")
    given = parser.parse_args()
    if unknown := set(given.formats) - set(FORMATS):
        parser.error(f"there is no format {unknown.pop()!r}")
    given.gguf.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    prompt = transformers.AutoTokenizer.from_pretrained(given.model).encode(TEXT * given.prompt)[: given.prompt]
    print(f"{given.model}, {torch.get_num_threads()} threads, llama-cpp-python {llama_cpp.__version__}")
    print(llama_cpp.llama_print_system_info().decode(), end="\n\n")
    print("| Weights | Runtime | A step, ms | Times llama.cpp's best | Tokens a second, with the prompt | Error |")
    print("| --- " * 6 + "|")
    with torch.no_grad():
        for name in given.formats or FORMATS:
            compare(name, given, prompt)


if __name__ == "__main__":
    main()
