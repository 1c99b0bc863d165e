"""From what the user names on the command line to a model with its inputs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from fxgraft._torch import fakes
from fxgraft.cli import builtin, files
from fxgraft.cli.errors import UsageError
from fxgraft.cli.options import Dtype, ModelOptions
from fxgraft.errors import headline

_HUB_ONLY = ("random_weights", "trust_remote_code", "attention")


@dataclass(frozen=True)
class LoadedModel:
    """A loaded model is called as `model(*args, **kwargs)`. `file` is the user's Python file, if it came from one."""

    name: str
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    file: Path | None = None


def load_model(name: str | None, options: ModelOptions) -> LoadedModel:
    """Load a Hugging Face id or folder, `file.py:name`, a `.pt2` file or, for None, the built-in transformer.

    Bad input raises a `UsageError`.
    """
    _check_device(options.device)
    torch.manual_seed(0)
    try:
        return _load(name, options)
    except RuntimeError as error:
        sizes = " ".join(f"--{option} {size}" for option in ("batch", "length") if (size := getattr(options, option)))
        subject = (name or "The built-in transformer") + (sizes and f" with {sizes}")
        raise UsageError(f"{subject} cannot be loaded: {headline(error)}") from error


def _load(name: str | None, options: ModelOptions) -> LoadedModel:
    if name is None:
        _refuse(options, ("trust_remote_code", "attention"), "the built-in transformer")
        built = builtin.build(options.batch or 1, options.length or 32)
        return _moved(LoadedModel("built-in transformer", *built, {}), options)
    file, colon, function = name.rpartition(":")
    if colon and file.endswith(".py"):
        return _from_function(Path(file).expanduser(), function, options)
    if name.endswith(".py"):
        files.require_file(Path(name))
        raise UsageError(f"Name the function that returns (model, args): {name}:name")
    if name.endswith(".pt2"):
        return _from_exported(Path(name).expanduser(), options)
    from fxgraft.cli import hub

    model, kwargs = hub.load(name, options)
    return _moved(LoadedModel(name, model, (), kwargs), ModelOptions(device=options.device))


def _from_function(file: Path, name: str, options: ModelOptions) -> LoadedModel:
    _refuse(options, ("batch", "length", *_HUB_ONLY), "a function that makes its own model and inputs")
    build = getattr(files.import_file(file), name, None)
    if not callable(build) or isinstance(build, torch.nn.Module):
        raise UsageError(f"{file} has no function {name!r}: name one that returns (model, args)")
    with files.users_code(file):
        built = build()
    if not isinstance(built, (tuple, list)) or len(built) not in (2, 3) or not callable(built[0]):
        raise UsageError(f"{file}:{name} must return (model, args), not a {type(built).__name__} like this one")
    model, args, kwargs = built[0], built[1], built[2] if len(built) == 3 else {}
    if isinstance(args, Mapping) and len(built) == 2:
        args, kwargs = (), args
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs, Mapping):
        raise UsageError(f"{file}:{name} must return (model, args) or (model, args, kwargs), with a tuple and a dict")
    return _moved(LoadedModel(f"{file}:{name}", model, tuple(args), dict(kwargs), file), options)


def _from_exported(file: Path, options: ModelOptions) -> LoadedModel:
    _refuse(options, ("dtype", "batch", "length", *_HUB_ONLY), "an exported program, which fixes its own inputs")
    files.require_file(file)
    try:
        with _logging_off():  # It logs a traceback before it raises.
            program = torch.export.load(file)
    except Exception as error:
        cause = headline(error.__context__ or error)
        raise UsageError(f"{file} cannot be loaded as a program saved by torch.export.save: {cause}") from error
    if program.example_inputs is None:
        raise UsageError(f"{file} holds no example inputs to call the model with")
    inputs = program.example_inputs
    if options.device is not None:
        program = move_to_device_pass(program, options.device)
    return _moved(LoadedModel(str(file), program.module(), tuple(inputs[0]), dict(inputs[1])), options)


def _moved(loaded: LoadedModel, options: ModelOptions) -> LoadedModel:
    if options.dtype is None and options.device is None:
        return loaded
    dtype = getattr(torch, Dtype(options.dtype).value) if options.dtype else None

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device=options.device, dtype=dtype if tensor.is_floating_point() else None)

    if isinstance(loaded.model, torch.nn.Module):
        loaded.model.to(device=options.device, dtype=dtype)
    args, kwargs = fakes.tree_map_only(torch.Tensor, move, (loaded.args, loaded.kwargs))
    return LoadedModel(loaded.name, loaded.model, args, kwargs, loaded.file)


def _check_device(device: str | None) -> None:
    try:
        torch.ones(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"The device {device!r} cannot be used here: {headline(error).partition('. ')[0]}") from error


def _refuse(options: ModelOptions, names: tuple[str, ...], kind: str) -> None:
    for name in names:
        if getattr(options, name):
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {kind}")


@contextmanager
def _logging_off() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
