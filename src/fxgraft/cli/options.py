"""The arguments and options that several commands take."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_PANEL = "Model"
_LARGEST_SIZE = 2**24


class Dtype(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float64 = "float64"


class Compiler(str, enum.Enum):
    inductor = "inductor"
    eager = "eager"


@dataclass(frozen=True)
class ModelOptions:
    """None leaves a choice to the kind of model."""

    dtype: Dtype | None = None
    device: str | None = None
    batch: int | None = None
    length: int | None = None
    random_weights: bool = False
    trust_remote_code: bool = False
    attention: str | None = None


ModelArgument = Annotated[
    str | None,
    Argument(
        metavar="[MODEL]",
        help="A Hugging Face id or folder, file.py:name (a function that returns (model, args)) or a .pt2 file. "
        "With none, a small built-in transformer.",
    ),
]
RulesOption = Annotated[
    Path | None, Option("--rules", metavar="FILE.py", help="Run the passes in this file's RULES, not the defaults.")
]
CompilerOption = Annotated[Compiler, Option("--compiler", help="eager needs no C++ compiler.")]
DtypeOption = Annotated[
    Dtype | None, Option("--dtype", help="Default: float32, or a file's own.", rich_help_panel=_PANEL)
]
DeviceOption = Annotated[str | None, Option("--device", help="Such as cpu or cuda:0.", rich_help_panel=_PANEL)]
BatchOption = Annotated[
    int | None, Option("--batch", min=1, max=_LARGEST_SIZE, help="Default: 1.", rich_help_panel=_PANEL)
]
LengthOption = Annotated[
    int | None,
    Option("--length", min=1, max=_LARGEST_SIZE, help="Tokens or audio frames. Default: 32.", rich_help_panel=_PANEL),
]
RandomWeightsOption = Annotated[
    bool, Option("--random-weights", help="Build the model from its config alone.", rich_help_panel=_PANEL)
]
TrustRemoteCodeOption = Annotated[
    bool, Option("--trust-remote-code", help="Run the code that comes with the model.", rich_help_panel=_PANEL)
]
AttentionOption = Annotated[
    str | None,
    Option("--attention", help="transformers' attention: sdpa, or eager for spelled out.", rich_help_panel=_PANEL),
]
