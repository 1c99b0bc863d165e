"""Models in Hugging Face's format, by id or from a folder."""

from __future__ import annotations

import codecs
import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fxgraft.cli.errors import UsageError
from fxgraft.cli.hub_inputs import inputs_for
from fxgraft.cli.options import Dtype, ModelOptions
from fxgraft.errors import headline


def load(name: str, options: ModelOptions) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Return the model in eval mode, and keyword arguments for one call of it."""
    source = _source(name)
    if importlib.util.find_spec("transformers") is None:
        raise UsageError(f"{name} is no file, and a Hugging Face model needs transformers: pip install transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = _model(name, source, _config(name, source, options), options).eval()
    return model, inputs_for(model, options.batch or 1, options.length)


def _source(name: str) -> str:
    path = Path(name).expanduser()
    if name and path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"The folder {name} has no config.json, so it holds no saved model")
        return str(path)
    if path.is_file():
        if path.suffix != ".json":
            raise UsageError(f"{name} is no model: give a Hugging Face id or folder, file.py:name or a .pt2 file")
        return str(path.parent if path.name == "config.json" else path)
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or ":" in name or not name:
        raise UsageError(f"No such file or folder: {name!r}")
    return name


def _config(name: str, source: str, options: ModelOptions) -> Any:
    import transformers

    try:
        with _readable(source) as path:
            return transformers.AutoConfig.from_pretrained(path, trust_remote_code=options.trust_remote_code)
    except Exception as error:
        if isinstance(error, OSError) and not Path(source).exists():
            raise UsageError(
                f"Unknown model {name}: it is no file or folder, and the Hugging Face Hub did not give it "
                f"({headline(error)})"
            ) from error
        raise _cannot_load(name, error) from error


@contextmanager
def _readable(source: str) -> Iterator[str]:
    """Yield the source or, as transformers cannot read a config with a byte order mark, a copy without one."""
    file = Path(source) / "config.json" if Path(source).is_dir() else Path(source)
    if not (file.is_file() and file.read_bytes().startswith(codecs.BOM_UTF8)):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        for code in file.parent.glob("*.py"):
            shutil.copy(code, folder)
        Path(folder, "config.json").write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        yield folder


def _model(name: str, source: str, config: Any, options: ModelOptions) -> Any:
    settings = {
        "dtype": getattr(torch, Dtype(options.dtype or Dtype.float32).value),
        "trust_remote_code": options.trust_remote_code,
        **({"attn_implementation": options.attention} if options.attention else {}),
    }
    auto, config.name_or_path = _auto_class(config), source
    try:
        if options.random_weights:
            return auto.from_config(config, **settings)
        return auto.from_pretrained(source, config=config, **settings)
    except Exception as error:
        hint = " With --random-weights, the config alone is enough." if isinstance(error, OSError) else ""
        raise _cannot_load(name, error, hint) from error


def _auto_class(config: Any) -> Any:
    """Return the auto class that builds the architecture which the config names, with its head."""
    import transformers
    from transformers.models.auto import modeling_auto

    wanted = (config.architectures or [None])[0]
    for auto, code in (getattr(config, "auto_map", None) or {}).items():
        if auto.startswith("AutoModel") and str(code).rpartition(".")[2] == wanted:
            return getattr(transformers, auto)
    heads = {
        "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        "AutoModelForQuestionAnswering": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
        "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        "AutoModelForObjectDetection": modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
        "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        "AutoModelForAudioClassification": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
        "AutoModelForCTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
        "AutoModelForTextEncoding": modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    }
    offered = {auto: names[config.model_type] for auto, names in heads.items() if config.model_type in names}
    for auto, classes in offered.items():
        if wanted in ([classes] if isinstance(classes, str) else classes):
            return getattr(transformers, auto)
    is_decoder = "AutoModelForMaskedLM" not in offered and not config.is_encoder_decoder
    if wanted is None and is_decoder and "AutoModelForCausalLM" in offered:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def _cannot_load(name: str, error: Exception, hint: str = "") -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"{name} needs code of its own to load. If you trust that code, pass --trust-remote-code")
    return UsageError(f"{name} cannot be loaded: {headline(error)}{hint}")
