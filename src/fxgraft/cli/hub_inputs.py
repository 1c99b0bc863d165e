"""Random inputs for a transformers model, made from its config."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch

from fxgraft.cli.errors import UsageError

_LENGTH = 32


def inputs_for(model: Any, batch: int, length: int | None) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters
    names = [model.main_input_name]
    if "return_loss" in parameters and "input_ids" in parameters:  # Two towers, as in CLIP, and both need input.
        names = [name for name in ("input_ids", "pixel_values", "input_features") if name in parameters]
    inputs = {name: _input(name, model, batch, length) for name in names}
    if model.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = _tokens(getattr(model.config, "decoder", model.config), batch, length)
    return inputs | ({"use_cache": False} if "use_cache" in parameters else {})


def _input(name: str, model: Any, batch: int, length: int | None) -> torch.Tensor:
    config = getattr(model.config, "encoder", None) or model.config
    if name == "input_ids":
        return _tokens(getattr(config, "text_config", config), batch, length)
    shape = None
    if name == "pixel_values":
        shape = _image(getattr(config, "vision_config", config))
    elif name in ("input_features", "input_values"):
        shape = _sound(getattr(config, "audio_config", config), length or _LENGTH)
    if shape is None:
        raise UsageError(
            f"There is no recipe for the {name} of {type(model).__name__}: "
            "write a function that returns (model, args), and name it as file.py:name"
        )
    return torch.randn(batch, *shape, dtype=model.dtype)


def _tokens(config: Any, batch: int, length: int | None) -> torch.Tensor:
    most = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    most = most if most and most > 0 else math.inf
    has_table = getattr(config, "rope_parameters", None) is None
    if length is not None and length > most and has_table:
        raise UsageError(f"--length is {length}, but the model has only {most} positions")
    return torch.randint(config.vocab_size, (batch, length or int(min(_LENGTH, most))))


def _image(config: Any) -> tuple[int, ...]:
    size = getattr(config, "image_size", None) or 224
    frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
    return *frames, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)


def _sound(config: Any, frames: int) -> tuple[int, ...] | None:
    if hasattr(config, "conv_stride"):  # Raw samples, as in wav2vec 2.0.
        return ((frames + 1) * math.prod(config.conv_stride),)
    if hasattr(config, "input_feat_per_channel"):
        return 4 * frames, config.input_feat_per_channel * config.input_channels
    if hasattr(config, "feature_projection_input_dim"):
        return frames, config.feature_projection_input_dim
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # Whisper takes one length.
        return config.num_mel_bins, 2 * config.max_source_positions
    if hasattr(config, "num_mel_bins"):
        return getattr(config, "max_length", None) or 8 * frames, config.num_mel_bins
    return (384 * (frames + 2),) if config.model_type == "moonshine" else None
