"""For each family of transformers' models that builds in small: is its largest layer reused, and does it start warm?

`python benchmarks/families.py [--check] [FAMILY ...]`. With `--check`, `fg.check` runs too. It takes no timings.
"""

import argparse
import collections
import contextlib
import multiprocessing
import tempfile
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import fxgraft as fg

SMALL = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim word_embed_proj_dim",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner moe_intermediate_size dff",
    6: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts num_key_value_heads",
    8: "head_dim d_kv rotary_dim",
    2: "num_experts_per_tok",
    128: "vocab_size",
    0: "pad_token_id",
}
MOST_PARAMETERS = 5_000_000


def build(family):
    default = transformers.AutoConfig.for_model(family).to_dict()
    sizes = {name: size for size, names in SMALL.items() for name in names.split() if name in default}
    config = transformers.AutoConfig.for_model(family, **sizes)
    ids = torch.randint(3, 100, (2, 7))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    kind = transformers.AutoModelForCausalLM
    if family in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        kind, inputs["decoder_input_ids"] = transformers.AutoModelForSeq2SeqLM, ids[:, :5].clone()
    elif family not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kind = transformers.AutoModelForMaskedLM
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("too large")
    model = kind.from_config(config).eval()
    model(**inputs)
    return model, inputs


def largest_layers(model):
    """The classes of the modules in a list of the model's depth."""
    lists = [part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) > 4]
    return {type(layer).__name__ for layers in lists for layer in layers if list(layer.children())}


@torch.no_grad()
def measure(family, check):
    try:
        model, inputs = build(family)
    except Exception:
        return None
    with tempfile.TemporaryDirectory() as folder:
        backend = fg.Backend(compiler="eager", tune=False, cache=folder)
        starts = []
        for _ in range(2):
            fast = fg.compile(model, backend)
            torch.testing.assert_close(fast(**inputs).logits, model(**inputs).logits, atol=1e-3, rtol=1e-3)
            starts.append(fg.starts(fast)[0])
            if starts[0].not_stored:
                break
        failures = fg.check(model, (), inputs, backend=backend).failures if check else []
    tallies = {name: starts[0].layers.get(name) for name in largest_layers(model)}
    traced = [f"{name}: {tally and tally.reason}" for name, tally in tallies.items() if not (tally and tally.reused)]
    return {"reused": traced, "warm": [] if starts[-1].warm else [starts[-1].outcome], "right": failures}


def attempt(job):
    try:
        return job[0], measure(*job)
    except Exception as error:
        return job[0], dict.fromkeys(["reused", "warm"], ("raised",)) | {"right": [repr(error)]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    tables = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM")
    families = sorted({name for table in tables for name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES")})
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    with contextlib.suppress(Exception):
        measure("llama", False)  # The workers inherit the imports.
    totals = collections.Counter()
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for family, found in pool.imap(attempt, [(family, options.check) for family in options.families or families]):
            totals.update(["built"] * bool(found) + [name for name, faults in (found or {}).items() if not faults])
            for name, faults in (found or {}).items():
                for fault in faults:
                    print(f"{family} is not {name}: {' '.join(fault.split())[:260]}", flush=True)
    print(dict(totals))


if __name__ == "__main__":
    main()
