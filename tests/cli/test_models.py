"""Models as users have them."""

import json
import sys

import pytest
import torch

import fxgraft as fg
from fxgraft.cli.errors import UsageError
from fxgraft.cli.models import ModelOptions, load_model

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHISPER = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8, "max_source_positions": 10}
WHISPER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
KINDS = {
    "LlamaForCausalLM": TEXT,
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "vocab_size": 32},
    "ViTForImageClassification": LAYERS | {"image_size": 8, "patch_size": 4},
    "WhisperForConditionalGeneration": WHISPER,
    "Wav2Vec2ForCTC": LAYERS | {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4},
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def saved(transformers, kind, folder):
    architecture = getattr(transformers, kind)
    model = architecture(architecture.config_class(**KINDS[kind]))
    model.save_pretrained(folder)
    return model


def call(loaded):
    with torch.no_grad():
        return loaded.model(*loaded.args, **loaded.kwargs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_folder(transformers, kind, tmp_path):
    model = saved(transformers, kind, tmp_path / "my model")
    loaded = load_model(str(tmp_path / "my model"), ModelOptions(batch=3, length=5))
    assert type(loaded.model).__name__ == kind and not loaded.model.training
    assert all(map(torch.equal, model.parameters(), loaded.model.parameters()))
    assert call(loaded).logits.shape[0] == 3


def test_random_weights_from_a_config_alone_that_was_saved_on_windows(transformers, tmp_path):
    config = json.dumps(TEXT | {"model_type": "llama"}, indent=1)
    (tmp_path / "config.json").write_text(config, encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(UsageError, match="--random-weights"):
        load_model(str(tmp_path), ModelOptions())
    for name in (tmp_path, tmp_path / "config.json"):
        logits = call(load_model(str(name), ModelOptions(dtype="bfloat16", length=5, random_weights=True))).logits
        assert (logits.dtype, logits.shape) == (torch.bfloat16, (1, 5, 32))


def test_weights_beside_a_config_that_was_edited_on_windows(transformers, tmp_path):
    model, config = saved(transformers, "LlamaForCausalLM", tmp_path), tmp_path / "config.json"
    config.write_text(config.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(load_model(str(tmp_path), ModelOptions()).model.lm_head.weight, model.lm_head.weight)


def test_more_tokens_than_positions(transformers, tmp_path):
    saved(transformers, "BertForMaskedLM", tmp_path)
    with pytest.raises(UsageError, match="only 512 positions"):
        load_model(str(tmp_path), ModelOptions(length=600))


def test_a_models_own_code_runs_only_when_asked_for(transformers, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
    code += "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
    code += "class Own(transformers.LlamaModel):\n    config_class = Config\n"
    (tmp_path / "own.py").write_text(code, encoding="utf-8")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Own"}
    config = TEXT | {"model_type": "own", "architectures": ["Own"], "auto_map": classes}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(UsageError, match="--trust-remote-code"):
        load_model(str(tmp_path), ModelOptions(random_weights=True))
    assert not (tmp_path / "ran").exists()
    loaded = load_model(str(tmp_path), ModelOptions(random_weights=True, trust_remote_code=True))
    assert type(loaded.model).__name__ == "Own"


def test_an_unknown_id(transformers, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="Unknown model nobody/nothing"):
        load_model("nobody/nothing", ModelOptions())


def test_a_function_in_a_file_with_a_sibling(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sibling_layers.py").write_text("import torch\nlayer = torch.nn.Linear(4, 2)", encoding="utf-8")
    code = "import torch\nfrom sibling_layers import layer\ndef build():\n    return layer, (torch.ones(3, 4),)"
    (tmp_path / "json.py").write_text(code, encoding="utf-8-sig", newline="\r\n")
    result = call(load_model(f"{tmp_path / 'json.py'}:build", ModelOptions(dtype="float64", device="cpu")))
    assert (result.dtype, result.shape) == (torch.float64, (3, 2)) and sys.modules["json"] is json


def test_an_exported_program(tmp_path):
    from testing.small_model import build, innocents

    torch.export.save(torch.export.export(*build()), tmp_path / "my model.pt2")
    loaded = load_model(str(tmp_path / "my model.pt2"), ModelOptions())
    report = fg.check(loaded.model, loaded.args, backend=fg.Backend(innocents(), compiler="eager", tune=False))
    assert report.ok and report.matches == {"swiglu": 2, "shifted": 2}

    (tmp_path / "my model.pt2").write_bytes(b"no archive")
    with pytest.raises(UsageError, match=r"torch\.export\.save"):
        load_model(str(tmp_path / "my model.pt2"), ModelOptions())
