"""Bytes on disk that processes of one user share. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import stat
import tempfile
import time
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

    def put(self, kind: str, key: str, data: bytes) -> None:
        """Write an entry, so that readers see the old one or the new one. The least recently used ones make room."""
        if len(data) >= self.max_bytes:
            log.info("An entry of %d bytes is too large for the cache", len(data))
            return
        try:
            self._write(self._path(kind, key), data)
            self._make_room()
        except OSError as error:
            log.info("The cache in %s cannot be written: %s", self.folder, error)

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
                content = file.read() if _is_ours(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        data = content[32:]
        if content[:32] != _seal(path, data):
            log.info("%s is damaged, or others could have written it", path)
            return None
        return data

    def _write(self, path: Path, data: bytes) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        if not _is_ours(path.parent.stat()):
            raise PermissionError(f"others can write to {path.parent}")
        descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_seal(path, data), data])
            os.replace(unfinished, path)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def _make_room(self) -> None:
        total = 0
        for entry in self.entries():
            total += entry.size
            if total > self.max_bytes:
                entry.path.unlink(missing_ok=True)
        for entry in self._files(_UNFINISHED):
            if time.time() - entry.last_used > _ABANDONED_AFTER:
                entry.path.unlink(missing_ok=True)

    def _files(self, suffix: str) -> list[Entry]:
        found = []
        for path in self.folder.glob(f"*/*{suffix}"):
            with contextlib.suppress(OSError):  # Another process removed it.
                status = path.stat()
                if stat.S_ISREG(status.st_mode):
                    found.append(Entry(path.parent.name, path, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.last_used)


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


def _is_ours(status: os.stat_result) -> bool:
    """Return whether nobody else could have written a file, which matters as entries hold code."""
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
