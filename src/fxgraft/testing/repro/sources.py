"""Values as Python source, and the user's functions with all that they name. Text gets in only through `repr`."""

from __future__ import annotations

import ast
import base64
import functools
import inspect
import itertools
import math
import sys
import zlib
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from fxgraft import patterns
from fxgraft._torch.operators import OpOverload, OpOverloadPacket
from fxgraft.cache.code_digest import names_in
from fxgraft.cache.objects import closure
from fxgraft.cache.source_files import is_installed
from fxgraft.ops import Op
from fxgraft.ops.comparing import spanned
from fxgraft.rewrite import Pattern, Rule
from fxgraft.testing.values.tensors import dense, has_storage

_RESERVED = {"torch", "fg", "aten", "before", "after", "inputs", "expected", "actual", "run", "given", "results"}
_SPELLED_OUT = 64


class NoSource(Exception):
    """A value cannot be written into a script."""


class Sources:
    """This collects the statements that a script needs before it can name some values."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.definitions: list[str] = []
        self._names: dict[int, tuple[str, Any]] = {id(torch): ("torch", torch)}

    def expression(self, value: Any, hint: str = "value") -> str:
        """Return source for a value, or raise `NoSource`."""
        if id(value) in self._names:
            return self._names[id(value)][0]
        if type(value) in (list, tuple, set) and not (isinstance(value, set) and not value):
            items = "".join(f"{self.expression(item)}, " for item in value)
            return {"list": "[%s]", "tuple": "(%s)", "set": "{%s}"}[type(value).__name__] % items
        if type(value) is dict:
            return "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename):
            return self._function(value, hint)
        if isinstance(value, Op):
            return self.expression(value.reference, value.__name__)
        if isinstance(value, (Rule, Pattern, functools.partial)):
            return self._built(value)
        return self._imported(value) or literal(value)

    def _module(self, module: ModuleType) -> str:
        name, file = module.__name__, getattr(module, "__file__", None)
        if name.startswith("torch.ops"):
            return name
        if name == "__main__" or not all(part.isidentifier() for part in name.split(".")):
            raise NoSource(name)
        if file and not is_installed(file):
            root = Path(file).parents[name.count(".") + (Path(file).stem == "__init__")]
            self.imports.update(dict.fromkeys(["import sys", f"sys.path.insert(0, {str(root)!r})"]))
        self.imports[f"import {name}"] = None
        return name

    def _imported(self, value: Any) -> str | None:
        module, name = sys.modules.get(getattr(value, "__module__", None) or ""), getattr(value, "__name__", "")
        if module is None or not isinstance(name, str) or getattr(module, name, None) is not value:
            return None
        return f"{self._module(module)}.{name}"

    def _built(self, value: Rule | Pattern | functools.partial[Any]) -> str:
        source = self.expression
        if isinstance(value, functools.partial):
            return "{}.partial({}, *{}, **{})".format(*map(source, (functools, value.func, value.args, value.keywords)))
        if isinstance(value, Rule):
            parts = source(value.pattern), source(value.replacement, "replacement"), source(value.when, "when")
            return "fg.Rule({}, {}, when={}, name={!r})".format(*parts, value.name)
        if getattr(patterns, value.name, None) is value:
            return f"fg.patterns.{value.name}"
        spellings = ", ".join(source(spelling.function, "pattern") for spelling in value.spellings)
        return f"fg.Pattern({spellings}, example={source(value.example)})"

    def _function(self, function: FunctionType, hint: str) -> str:
        stem = function.__name__ if function.__name__.strip("_").isidentifier() else hint
        name = self._claim(stem, function)
        tree = _definition_of(function)
        named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & {*names_in(function.__code__)}
        scope = {
            variable: function.__globals__[variable] for variable in sorted(named) if variable in function.__globals__
        }
        renamed = {variable: self._bind(variable, value) for variable, value in (scope | closure(function)).items()}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = renamed.get(node.id, node.id)
            elif isinstance(node, ast.Nonlocal):
                raise NoSource(function.__name__)
            elif isinstance(node, ast.arg):
                node.annotation = None
        defaults = {key: self._parsed(value) for key, value in (function.__kwdefaults__ or {}).items()}
        tree.args.kw_defaults = [defaults.get(parameter.arg) for parameter in tree.args.kwonlyargs]
        tree.args.defaults = list(map(self._parsed, function.__defaults__ or ()))
        if isinstance(tree, ast.FunctionDef):
            tree.name, tree.decorator_list, tree.returns = name, [], None
        self.definitions.append(f"{name} = " * isinstance(tree, ast.Lambda) + ast.unparse(tree))
        return name

    def _parsed(self, value: Any) -> ast.expr:
        return ast.parse(self.expression(value), mode="eval").body

    def _bind(self, name: str, value: Any) -> str:
        """Return the script's name for one of a function's variables."""
        expression = self.expression(value, name)
        if id(value) in self._names or (expression == name and isinstance(value, ModuleType)):
            return expression
        name = self._claim(name, value)
        self.definitions.append(f"{name} = {expression}")
        return name

    def _claim(self, stem: str, value: Any) -> str:
        taken = _RESERVED | {name for name, _ in self._names.values()}
        variants = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        name = next(variant for variant in variants if variant not in taken)
        self._names[id(value)] = name, value
        return name


def literal(value: Any, similar: bool = False) -> str:
    """Return source for a plain value, an op or a tensor. `similar` allows random floats of the same spread."""
    if isinstance(value, Tensor):
        return _tensor(value.detach() if has_storage(value) else dense(value), similar)
    if type(value) is float and not math.isfinite(value):
        return f"float({str(value)!r})"
    if value is None or value is Ellipsis or type(value) in (bool, int, float, complex, str, bytes):
        return repr(value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, (OpOverload, OpOverloadPacket)):
        return f"torch.ops.{value}"
    raise NoSource(type(value).__name__)


def _tensor(tensor: Tensor, similar: bool) -> str:
    flat, dtype = spanned(tensor), tensor.dtype
    if similar and tensor.is_floating_point() and tensor.numel() > 1 and (wide := tensor.double()).isfinite().all():
        data = f"torch.randn({len(flat)}).mul({wide.std():.3g}).add({wide.mean():.3g})"
        data += "" if dtype == torch.float32 else f".to({dtype})"
    elif len(flat) <= _SPELLED_OUT:
        data = f"torch.tensor([{', '.join(map(literal, flat.resolve_conj().tolist()))}], dtype={dtype})"
    else:
        packed = zlib.compress(flat.resolve_conj().to("cpu", copy=True).view(torch.uint8).numpy().tobytes())
        data = f"zlib.decompress(base64.b64decode({base64.b64encode(packed)!r}))"
        data = f"torch.frombuffer(bytearray({data}), dtype={dtype})"
    data += "" if tensor.is_cpu else f".to({str(tensor.device)!r})"
    if not tensor.is_contiguous():
        return f"{data}.as_strided({tuple(tensor.shape)}, {tensor.stride()})"
    return data if tensor.dim() == 1 else f"{data}.view({tuple(tensor.shape)})"


def _definition_of(function: FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError) as error:
        raise NoSource(function.__name__) from error
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, (ast.FunctionDef, ast.Lambda))
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if len(found) > 1 and sys.version_info >= (3, 11):  # Several lambdas on one line.
        columns = [column for _, _, column, end in code.co_positions() if column and end]
        around = [node for node in found if columns and node.col_offset <= min(columns)]
        found = sorted(around, key=lambda node: node.col_offset)[-1:]
    if len(found) != 1:
        raise NoSource(function.__name__)
    return found[0]
