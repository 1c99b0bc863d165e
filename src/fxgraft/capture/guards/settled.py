"""A quick form of a capture's guards, for as long as the model's objects stay the ones that they are.

Most guards read the model through chains of dict lookups. While none of those dicts has a new version, every chain ends
where it did, so its guards need not run. What is reached in another way is read again, once for each distinct object.
"""

from __future__ import annotations

import array
import ast
import collections
import inspect
import operator
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch._C._dynamo.guards import dict_version

from fxgraft.cache.objects import CONSTANTS
from fxgraft.capture.guards import expressions
from fxgraft.capture.guards.expressions import GuardExpr

Step = tuple[int | None, str]
"""The number of a value's base, and an expression on that."""
Lookup = tuple[Mapping[Any, Any], Any, Any]
"""A dict, a key and its value."""

_PATIENCE = 16
"""Writing the quick check costs as much as it saves in a few dozen calls."""
_DICTS = (dict, collections.OrderedDict)
_ATTRIBUTE = re.compile(r"\{0\}\.(\w+)")
_ITEM = re.compile(r"(?:\{0\}\[|dict\.__getitem__\(\{0\}, )('\w*'|\d+)[\])]")
_IN_DICT = re.compile(r"len\(\{0\}\)|\((b?'\w*'|\d+) in \{0\}\)")
_IN_INSTANCE = re.compile(r"\('\w*' in \{0\}\.__dict__\)|sorted\(\{0\}\.__dict__\)")
_PATH = re.compile(r"(?<![\w.])L(?:\['\w+'\]|\[\d+\]|\.\w+\b(?!\())+")
_SIZES = re.compile(r"(?<![\w.])[kv]\d+\.(?:size|stride)\(\)")
_ITSELF = re.compile(r"(\w+) is \1")


def failing_test(expr: GuardExpr, value: str, index: int) -> str:
    """Return the expression that is true if guard `index` fails for the variable `value`."""
    differs = {"==": " !=", "is": " is not", "function": ".__code__ is not"}[expr.comparison]
    return f"{expr.expression.format(value)}{differs} c{index}"


@dataclass(frozen=True)
class QuickCheck:
    check: Callable[[Mapping[str, Any]], bool | None]
    """Says whether the guards hold, or None if something has changed and they must all be run."""
    watch: Watch


class Watch:
    """Tells whether the dicts and the objects that guards read are as they were. `lookups` were found in them."""

    def __init__(self, dicts: list[Any], instances: list[Any], typed: list[Any], lookups: list[Lookup]) -> None:
        self._empty = [table for table in dicts if not table]
        self._tables = [table for table in dicts if table]
        self._instances, self._typed, self._lookups = instances, typed, lookups
        self._attributes, self._types = list(map(vars, instances)), list(map(type, typed))
        self._versions = self._read_versions()

    def is_unchanged(self) -> bool:
        return self._has_same_kinds() and self._read_versions() == self._versions

    def renew(self) -> bool:
        """Accept the writes since, for which all guards hold, if they have led no lookup elsewhere."""
        versions = self._read_versions()
        if versions == self._versions or not self._has_same_kinds():
            return False
        has_same_dicts = all(map(operator.is_, map(vars, self._instances), self._attributes))
        if not has_same_dicts or any(table.get(key, self) is not value for table, key, value in self._lookups):
            return False
        self._versions = versions
        return True

    # A call has pushed all of these out of the CPU's cache. A list's copy fetches them side by side, and an array is
    # compared without a fetch for each number.
    def _has_same_kinds(self) -> bool:
        return not any(self._empty.copy()) and list(map(type, self._typed.copy())) == self._types

    def _read_versions(self) -> array.array[int]:
        return array.array("Q", map(dict_version, [*self._tables, *map(vars, self._instances)]))  # type: ignore[arg-type]


class Settler:
    """Writes the quick check, from a call for which all guards hold. `scope` holds the globals of the full check."""

    def __init__(self, steps: Sequence[Step], scope: Mapping[str, Any], frame_locals: Mapping[str, Any]) -> None:
        self._steps, self._scope = steps, {**scope, "L": frame_locals, "dict_version": dict_version}
        self._values: list[Any] = []
        self._functions: dict[str, Callable[[Any], Any]] = {}
        self._names: list[str] = []
        """For each step, the variable that holds its value."""
        self._known: dict[Hashable, str] = {}
        self._of_call: set[str] = set()
        self._about_call: list[str] = []
        self._about_model: list[str] = []
        self._dicts: dict[int, Any] = {}
        self._instances: dict[int, Any] = {}
        self._typed: dict[int, Any] = {}
        self._lookups: list[Lookup] = []

    def check(self, guards: Sequence[tuple[int, GuardExpr]], tests: Sequence[str]) -> QuickCheck:
        """Return the check for `guards`, each a step with its expression, and for the `tests` that follow them."""
        tensors = []
        for index, (step, expr) in enumerate(guards):
            self._read_up_to(step)
            if expr.comparison == "tensor":
                tensors.append(self._names[step])
            elif expr.comparison != "once":
                self._guard(step, expr, index)
        self._read_up_to(len(self._steps) - 1)
        tests = [re.sub(r"\bv(\d+)\b(?!')", lambda found: self._names[int(found[1])], test) for test in tests]
        tests = self._with_variables([test for test in tests if not _ITSELF.fullmatch(test)])
        last = [f"if not ({test}): return False" for test in [f"tensors({', '.join(tensors)})", *tests]]
        body = "\n  ".join([*self._about_call, "if not is_unchanged(): return None", *self._about_model, *last])
        scope, typed = self._scope, list((self._typed | self._instances).values())
        watch = Watch(list(self._dicts.values()), list(self._instances.values()), typed, self._lookups)
        scope.update(is_unchanged=watch.is_unchanged, L=None)
        exec(
            compile(
                f"def check(L):\n try:\n  {body}\n except Exception: return None\n return True", "<guards>", "exec"
            ),
            scope,
        )
        self._values.clear()
        return QuickCheck(scope["check"], watch)

    def _with_variables(self, tests: Sequence[str]) -> list[str]:
        """Return the tests with a variable for each tensor and its sizes, which a KV cache has hundreds of."""
        paths: list[str] = []
        for base, template in self._steps:
            paths.append(template.format(None if base is None else paths[base]))
        names = dict(zip(paths, self._names, strict=True))
        read: dict[str, str] = {}

        def variable(found: re.Match[str]) -> str:
            if found[0] in read:
                return read[found[0]]
            read[found[0]] = f"m{len(read)}"
            return f"({read[found[0]]} := {found[0]})"

        return [_SIZES.sub(variable, _PATH.sub(lambda path: names.get(path[0], path[0]), test)) for test in tests]

    def _read_up_to(self, last: int) -> None:
        for base, template in self._steps[len(self._values) : last + 1]:
            if template not in self._functions:
                self._functions[template] = eval(f"lambda base: {template.format('base')}", self._scope)
            read, owner = self._functions[template], None if base is None else self._values[base]
            self._values.append(value := read(owner))
            source = None if base is None else self._names[base]
            if (source, template) not in self._known:
                is_settled = (source is None or source.startswith("k")) and read(owner) is value
                self._known[source, template] = self._read(source, template, owner, value, is_settled)
            self._names.append(self._known[source, template])

    def _read(self, source: str | None, template: str, owner: Any, value: Any, is_settled: bool) -> str:
        """Return the variable for one step's value, and add what gives it or shows that it is the same."""
        name, text = f"v{len(self._names)}", template.format(source)
        if source in self._of_call or template in ("L['args']", "L['kwargs']"):
            self._of_call.add(name)
            self._about_call.append(f"{name} = {text}")
        elif not is_settled:
            self._about_model.append(f"{name} = {text}")
        else:
            self._scope[name := self._known.setdefault(id(value), f"k{len(self._names)}")] = value
            if not self._is_lookup(template, owner, value):
                self._about_model.append(f"if {text} is not {name}: return None")
        return name

    def _is_lookup(self, template: str, owner: Any, value: Any) -> bool:
        """Watch the dict or the class that a step reads, if it does no more than that."""
        if template == "type({0})":
            return self._follows(expressions.TYPE, owner)
        if (item := _ITEM.fullmatch(template)) and type(owner) in _DICTS:
            self._dicts[id(owner)] = owner
            return self._note_lookup(owner, ast.literal_eval(item[1]), value)
        attribute = _ATTRIBUTE.fullmatch(template)
        if attribute is None or type(owner).__getattribute__ is not object.__getattribute__ or not _has_dict(owner):
            return False
        in_class = inspect.getattr_static(type(owner), attribute[1], None)
        if attribute[1] == "__dict__" or in_class is vars(object)["__class__"]:
            return self._watch_instance(owner)
        is_plain = not inspect.isdatadescriptor(in_class) and self._note_lookup(vars(owner), attribute[1], value)
        return is_plain and self._watch_instance(owner)

    def _note_lookup(self, table: Mapping[Any, Any], key: Any, value: Any) -> bool:
        if is_there := table.get(key, self) is value:
            self._lookups.append((table, key, value))
        return is_there

    def _watch_instance(self, owner: Any) -> bool:
        self._instances[id(owner)] = owner
        return True

    def _guard(self, step: int, expr: GuardExpr, index: int) -> None:
        name, value = self._names[step], self._values[step]
        if (name, expr) in self._known or (name.startswith("k") and self._follows(expr, value)):
            return
        self._known[name, expr] = name
        lines, answer = (self._about_call, False) if name in self._of_call else (self._about_model, None)
        lines.append(f"if {failing_test(expr, name, index)}: return {answer}")

    def _follows(self, expr: GuardExpr, value: Any) -> bool:
        """Return whether a guard on a settled value holds for as long as what is watched stays the same."""
        if expr == expressions.TYPE:
            if type(value) not in (*CONSTANTS, *_DICTS):
                self._typed[id(value)] = value
            return True
        if expr.expression == "{0}":
            return expr.comparison == "is" or (expr.comparison == "==" and type(value) in CONSTANTS)
        # An OrderedDict keeps its order apart from its version.
        has_keys = expr == expressions.KEYS and type(value) in _DICTS and (type(value) is dict or len(value) < 2)
        if has_keys or (type(value) in _DICTS and _IN_DICT.fullmatch(expr.expression)):
            self._dicts[id(value)] = value
            return True
        return bool(_IN_INSTANCE.fullmatch(expr.expression)) and _has_dict(value) and self._watch_instance(value)


def _has_dict(value: Any) -> bool:
    return bool(type(value).__dictoffset__) and not isinstance(value, type) and type(vars(value)) is dict


class SettlingCheck:
    """Runs the `full` check, and the quick one that `settle` gives once the full one has passed a few times."""

    def __init__(self, full: Callable[[Mapping[str, Any]], bool], settle: Callable[..., QuickCheck]) -> None:
        self._full, self._settle = full, settle
        self._quick: QuickCheck | None = None
        self._passes, self._patience = 0, _PATIENCE

    def __call__(self, frame_locals: Mapping[str, Any]) -> bool:
        quick = self._quick
        if quick is not None and (holds := quick.check(frame_locals)) is not None:
            return holds
        if not self._full(frame_locals):
            return False
        if quick is not None and quick.watch.renew():  # As after each `generate`, which sets and deletes attributes.
            return True
        self._passes += 1
        if self._passes >= self._patience:  # A model that changes itself at each call is settled ever more seldom.
            self._passes, self._patience = 0, self._patience * 4
            self._quick = self._settle(frame_locals)
        return True
