"""The user's own functions, copied into a script with all that they name."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from fxgraft import patterns
from fxgraft.cache.code_digest import names_in
from fxgraft.ops import Op
from fxgraft.rewrite import Pattern, Rule
from fxgraft.testing.calls.reach import is_users
from fxgraft.testing.repro.literals import NoSource, literal

_RESERVED = {"torch", "fg", "aten", "before", "after", "inputs", "expected", "actual", "unpack", "program", "close"}


class Sources:
    """Collects the statements that a script needs before it can name some values."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.definitions: list[str] = []
        self._names: dict[int, tuple[str, Any]] = {id(torch): ("torch", torch)}

    def expression(self, value: Any, hint: str = "value") -> str:
        """Source for a value. Raises `NoSource` for one that has none."""
        if id(value) in self._names:
            return self._names[id(value)][0]
        if type(value) in (list, tuple, set) and not (isinstance(value, set) and not value):
            items = ", ".join(self.expression(each) for each in value)
            if type(value) is tuple:
                return f"({items}{',' * (len(value) == 1)})"
            return f"[{items}]" if type(value) is list else f"{{{items}}}"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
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
        if name == "__main__" or not all(each.isidentifier() for each in name.split(".")):
            raise NoSource(name)
        if file and is_users(file):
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
        self.imports["import fxgraft as fg"] = None
        source = self.expression
        if isinstance(value, functools.partial):
            return (
                f"{source(functools)}.partial({source(value.func)}, *{source(value.args)}, **{source(value.keywords)})"
            )
        if isinstance(value, Rule):
            parts = source(value.pattern), source(value.replacement, "replacement"), source(value.when, "when")
            return "fg.Rule({}, {}, when={}, name={!r})".format(*parts, value.name)
        if getattr(patterns, value.name, None) is value:
            return f"fg.patterns.{value.name}"
        spellings = ", ".join(source(each.function, "pattern") for each in value.spellings)
        return f"fg.Pattern({spellings}, example={source(value.example)})"

    def _function(self, function: FunctionType, hint: str) -> str:
        stem = function.__name__ if function.__name__.strip("_").isidentifier() else hint
        name = self._claim(stem, function)
        tree = _definition_of(function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & {*names_in(function.__code__)}
        scope = {each: function.__globals__[each] for each in sorted(named) if each in function.__globals__}
        renamed = {each: self._bind(each, value) for each, value in scope.items()}
        renamed |= {each: self._bind(each, cell.cell_contents) for each, cell in cells.items()}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = renamed.get(node.id, node.id)
            elif isinstance(node, ast.Nonlocal):
                raise NoSource(function.__name__)
            elif isinstance(node, ast.arg):
                node.annotation = None
        self._fix_defaults(tree, function)
        if isinstance(tree, ast.FunctionDef):
            tree.name, tree.decorator_list, tree.returns = name, [], None
        self.definitions.append(
            ast.unparse(tree) if isinstance(tree, ast.FunctionDef) else f"{name} = {ast.unparse(tree)}"
        )
        return name

    def _fix_defaults(self, tree: ast.FunctionDef | ast.Lambda, function: FunctionType) -> None:
        def parsed(value: Any) -> ast.expr:
            return ast.parse(self.expression(value), mode="eval").body

        given = function.__kwdefaults__ or {}
        tree.args.defaults = [parsed(each) for each in function.__defaults__ or ()]
        tree.args.kw_defaults = [parsed(given[e.arg]) if e.arg in given else None for e in tree.args.kwonlyargs]

    def _bind(self, name: str, value: Any) -> str:
        """The script's name for one of a function's variables."""
        expression = self.expression(value, name)
        if id(value) in self._names or (expression == name and isinstance(value, ModuleType)):
            return expression
        name = self._claim(name, value)
        self.definitions.append(f"{name} = {expression}")
        return name

    def _claim(self, stem: str, value: Any) -> str:
        taken = _RESERVED | {name for name, _ in self._names.values()}
        name = next(each for each in _variants(stem) if each not in taken)
        self._names[id(value)] = name, value
        return name


def _variants(stem: str) -> Iterator[str]:
    return itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))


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
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if len(found) > 1 and sys.version_info >= (3, 11):  # Several lambdas on one line.
        columns = [column for _, _, column, end in code.co_positions() if column and end]
        around = [node for node in found if columns and node.col_offset <= min(columns)]
        found = sorted(around, key=lambda node: node.col_offset)[-1:]
    if len(found) != 1:
        raise NoSource(function.__name__)
    return found[0]
