"""The code that a process runs, as a key: the installed packages, and the contents of every other loaded file."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from pathlib import Path

from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.cache.libraries import is_pythons_own

SourceFiles = Mapping[str, tuple[str, str]]
"""For the name of a module, its path and a digest of its contents."""

_KEYED_BY_VERSION = ("torch", "fxgraft", "_remote_module_non_scriptable", "__mp_main__")
"""Beside the two packages, modules that torch and multiprocessing make as they run."""
_INSTALLED_IN = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), f"{Path(__file__).parents[1]}{os.sep}")
_RECORDED_CODE = re.compile(r"\n(\w[^,\n]*),(?:(?<=\.py,)|(?<=\.so,)|(?<=\.pyd,))(\w+=[^,]+)")


def installed_packages() -> dict[str, list[str]]:
    """Return for each package on `sys.path` a digest of its release, down to the hashes recorded for its files."""
    found: dict[str, list[str]] = {}
    for release in _releases():
        found.setdefault(os.path.basename(release).partition("-")[0], []).append(_records(release)[1])
    return dict(sorted(found.items()))


def is_owned(path: str) -> bool:
    """Return whether an installed package has recorded a file."""
    return path in _owned(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _owned(search_path: tuple[str, ...]) -> frozenset[str]:
    return _union(*(_records(release)[0] for release in _releases()))


def loaded(traced: Iterable[types.CodeType] = ()) -> SourceFiles:
    """Return the loaded modules that no installed package owns, and any other such file that `traced` code is from.

    Raise `Unkeyable` for one that was edited after it was loaded, as its contents then stand for other code.
    """
    modules = _unowned_modules()
    files = {name: vars(module)["__file__"] for name, module in modules.items()}
    for name, module in modules.items():
        if _is_edited(files[name], vars(module).get("__cached__"), name == "__main__"):
            raise Unkeyable(f"{files[name]} has been edited since it was loaded")
    if paths := {code.co_filename for code in traced}:
        paths -= {vars(module).get("__file__") for module in _modules().values()}
        files |= {path: path for path in paths if _is_users(path)}
    return {name: (path, _digest(path)) for name, path in files.items()}


def first_changed(stored: SourceFiles, in_this_program: bool = True) -> str | None:
    """Return the path of a file that differs from the stored one, or that was not loaded then.

    Unless `in_this_program`, the files are only compared with what now lies at the stored paths.
    """
    present = loaded() if in_this_program else {}
    for name, (path, digest) in stored.items():
        if name not in present and not os.path.exists(path):
            path = _moved(name, path)
        path, now = present.get(name) or (path, _digest(path))
        if now != digest:
            return path
    return next((path for name, (path, _) in present.items() if name not in stored), None)


def module_in(path: str) -> types.ModuleType | None:
    """Return the module that was loaded from a file."""
    return next((module for module in _modules().values() if vars(module).get("__file__") == path), None)


def _moved(name: str, path: str) -> str:
    """Return where a module that is not loaded yet would come from, now that its stored path is gone."""
    parts = Path(path).parts[-name.count(".") - 1 - (Path(path).stem == "__init__") :]
    return next((moved for folder in sys.path if os.path.isfile(moved := os.path.join(folder, *parts))), path)


def _modules() -> dict[str, types.ModuleType]:
    """Return the loaded modules, without `isinstance`, which would make a lazy one load."""
    return {name: module for name, module in sys.modules.copy().items() if issubclass(type(module), types.ModuleType)}


def _unowned_modules() -> dict[str, types.ModuleType]:
    owned = _union(*(_records(release)[0] for release in _releases()))
    return {
        name: module
        for name, module in _modules().items()
        if isinstance(path := object.__getattribute__(module, "__dict__").get("__file__"), str)
        and path not in owned
        and name.partition(".")[0] not in _KEYED_BY_VERSION
        and _is_users(path)
    }


def _is_users(path: str) -> bool:
    return not is_pythons_own(path) and os.path.isfile(path)


def _is_edited(path: str, compiled: str | None, is_main: bool) -> bool:
    changed = os.path.getmtime(path)
    if changed <= sys.modules["fxgraft"].IMPORTED_AT:
        return False
    return changed > os.path.getmtime(compiled) if compiled and os.path.exists(compiled) else is_main


def _releases() -> list[str]:
    """Return each release's `dist-info` folder, less those that setuptools vendors and adds as Inductor imports it."""
    found = {Path(folder).absolute(): None for folder in sys.path}
    records = {folder: _releases_in(folder) for folder in found}
    return [release for folder in found if not any(map(records.get, folder.parents)) for release in records[folder]]


def _releases_in(folder: Path) -> list[str]:
    try:
        named = [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return []
    return [release for release in named if os.path.exists(os.path.join(release, "RECORD"))]


@functools.cache
def _records(release: str) -> tuple[frozenset[str], str]:
    """Return the code files that a release owns, and a digest of its name and their hashes."""
    lines = _RECORDED_CODE.findall("\n" + Path(release, "RECORD").read_text(encoding="utf-8", errors="replace"))
    folder, name = os.path.split(release)
    digest = hashlib.sha256("".join([name, *sorted(map("".join, lines))]).encode())
    return frozenset([f"{folder}{os.sep}{path}" for path, _ in lines]), digest.hexdigest()


@functools.lru_cache(maxsize=1)
def _union(*sets: frozenset[str]) -> frozenset[str]:
    return frozenset().union(*sets)


def _digest(path: str) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return "missing"


def is_installed(path: str) -> bool:
    """Return whether a source file is Python's own, fxgraft's or an installed package's, and so not the user's."""
    return path.startswith(_INSTALLED_IN) or is_pythons_own(path)
