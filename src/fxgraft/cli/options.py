"""The arguments and options that several commands take."""

import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_LARGEST_SIZE = 2**24


class Dtype(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float64 = "float64"


class CompilerName(str, enum.Enum):
    inductor = "inductor"
    eager = "eager"


def _option(help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Model", **settings)


@dataclass(frozen=True)
class ModelOptions:
    """These options say how to load a model. None leaves a choice to the kind of model."""

    dtype: Annotated[Dtype | None, _option("Default: float32, or a file's own.")] = None
    device: Annotated[str | None, _option("Such as cpu or cuda:0.")] = None
    batch: Annotated[int | None, _option("Default: 1.", min=1, max=_LARGEST_SIZE)] = None
    length: Annotated[int | None, _option("Tokens or audio frames. Default: 32.", min=1, max=_LARGEST_SIZE)] = None
    random_weights: Annotated[bool, _option("Build the model from its config alone.", "--random-weights")] = False
    trust_remote_code: Annotated[bool, _option("Run the code that comes with the model.", "--trust-remote-code")] = (
        False
    )
    attention: Annotated[str | None, _option("transformers' attention: sdpa, or eager for spelled out.")] = None


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `ModelOptions` in the place of a command's first parameter, which gets them as one."""
    own, fields = (inspect.signature(source, eval_str=True).parameters for source in (command, ModelOptions))

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(ModelOptions(**{name: given.pop(name) for name in fields}), **given)

    run.__signature__ = inspect.Signature([*own.values(), *fields.values()][1:])  # type: ignore[attr-defined]
    return run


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
CompilerOption = Annotated[CompilerName, Option("--compiler", help="eager needs no C++ compiler.")]
