"""Bytes on disk that processes of one user share, or that root has written for all. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

CacheOption = bool | str | os.PathLike[str]

_SUFFIX = ".fxgraft"
_UNFINISHED = ".fxgraft-unfinished"
_DEFAULT_MEGABYTES = 2048
_ABANDONED_AFTER = 3600.0


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    size: int
    last_used: float


@dataclass(frozen=True)
class Cache:
    """Holds entries by kind and key. No call raises for the state of the folder: what cannot be trusted is a miss."""

    folder: Path
    max_bytes: int

    @staticmethod
    def of(option: CacheOption) -> Cache | None:
        """Return the cache that `Backend(cache=option)` means."""
        if option is False:
            return None
        if option is not True and not isinstance(option, (str, os.PathLike)):
            raise TypeError(f"cache must be True, False or a folder, not {option!r}")
        folder = _default_folder() if option is True else Path(option)
        return Cache(folder.expanduser().absolute(), _max_bytes())

    def get(self, kind: str, key: str) -> bytes | None:
        path = self._path(kind, key)
        data = self._read(path)
        if data is not None:
            with contextlib.suppress(OSError):
                os.utime(path)
        return data

    def has(self, kind: str, key: str) -> bool:
        return os.path.exists(self._path(kind, key))

    def put(self, kind: str, key: str, data: bytes) -> str | None:
        """Write an entry whole, or return why that could not be done. The least recently used ones make room."""
        try:
            if len(data) >= self.max_bytes:
                raise OSError(f"an entry of {len(data)} bytes is too large for it")
            self._write(self._path(kind, key), data)
            self._make_room()
        except OSError as error:
            log.info("The cache in %s cannot be written: %s", self.folder, error)
            return f"the cache cannot be written ({error.strerror or error})"
        return None

    def entries(self) -> list[Entry]:
        """Return the entries, the most recently used first."""
        return self._files(_SUFFIX)

    def read(self, entry: Entry) -> bytes | None:
        """Return an entry's bytes. It does not count as a use."""
        return self._read(entry.path)

    def clear(self) -> int:
        """Remove the entries, and nothing else that lies in the folder. Return their number."""
        entries = self.entries()
        for entry in entries + self._files(_UNFINISHED):
            entry.path.unlink(missing_ok=True)
        return len(entries)

    def _path(self, kind: str, key: str) -> Path:
        if not kind.replace("-", "_").isidentifier():
            raise ValueError(f"A kind of cache entry is one word, not {kind!r}")
        return self.folder / kind / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)

    def _read(self, path: Path) -> bytes | None:
        try:
            with path.open("rb") as file:
                content = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
        except OSError as error:
            if isinstance(error, PermissionError):
                _warn_of_unreadable(self.folder)
            return None
        data = content[32:]
        if content[:32] != _seal(path, data):
            log.info("%s is damaged, or others could have written it", path)
            return None
        return data

    def _write(self, path: Path, data: bytes) -> None:
        mode = 0o755 if os.name == "posix" and os.geteuid() == 0 else 0o700  # Only root's are of use to others.
        self.folder.mkdir(mode, parents=True, exist_ok=True)
        path.parent.mkdir(mode, exist_ok=True)
        if not _is_trusted(path.parent.stat()):
            raise PermissionError(f"others can write to {path.parent}")
        unfinished = path.with_name(uuid.uuid4().hex + _UNFINISHED)
        try:
            with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o644)) as file:
                file.writelines([_seal(path, data), data])
            os.replace(unfinished, path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _make_room(self) -> None:
        found = list(self._statuses())
        if sum(status.st_size for _, _, status in found) > self.max_bytes:
            total = 0
            for entry in self.entries():
                total += entry.size
                if total > self.max_bytes:
                    entry.path.unlink(missing_ok=True)
        for _, path, status in found:
            if path.endswith(_UNFINISHED) and time.time() - status.st_mtime > _ABANDONED_AFTER:
                Path(path).unlink(missing_ok=True)

    def _files(self, suffix: str) -> list[Entry]:
        found = [(kind, path, status) for kind, path, status in self._statuses() if path.endswith(suffix)]
        entries = [Entry(kind, Path(path), status.st_size, status.st_mtime) for kind, path, status in found]
        return sorted(entries, key=lambda entry: -entry.last_used)

    def _statuses(self) -> Iterator[tuple[str, str, os.stat_result]]:
        """Yield the kind, path and status of each of our files. Every write does this, so it makes no `Path`."""
        for kind in _listing(self.folder):
            for file in _listing(kind.path):
                with contextlib.suppress(OSError):  # Another process removed it.
                    if file.name.endswith((_SUFFIX, _UNFINISHED)) and file.is_file():
                        yield kind.name, file.path, file.stat()


def _listing(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _default_folder() -> Path:
    if chosen := os.environ.get("FXGRAFT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fxgraft"


def _max_bytes() -> int:
    text = os.environ.get("FXGRAFT_CACHE_MAX_MB") or str(_DEFAULT_MEGABYTES)
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"FXGRAFT_CACHE_MAX_MB must be a number of megabytes, not {text!r}")
    return int(float(text) * 2**20)


def _seal(path: Path, data: bytes) -> bytes:
    """Return a checksum that covers the entry's name, so that a whole entry under another name counts as damaged."""
    digest = hashlib.sha256(f"{path.parent.name}/{path.name}".encode())
    digest.update(data)
    return digest.digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user or root could have written a file, which matters as entries hold code."""
    return os.name != "posix" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


@functools.cache
def _warn_of_unreadable(folder: Path) -> None:
    log.warning("This user may not read the cache in %s, so nothing starts from it", folder)
