"""`fxgraft cache`."""

import dataclasses
import enum
import json
import time
from pathlib import Path
from typing import Annotated

import typer

from fxgraft.cache import outcomes
from fxgraft.cache.store import Cache
from fxgraft.cli import options as shared
from fxgraft.cli.errors import UsageError, as_usage_error
from fxgraft.cli.options import CompilerName, ModelOptions

_KINDS = {
    "start": "captures with their guards",
    "graph": "compiled graphs",
    "choice": "measured kernel choices",
    "library": "built kernels",
    outcomes.KIND: "notes on the last starts",
}


class Action(str, enum.Enum):
    list = "list"
    why = "why"
    clear = "clear"
    verify = "verify"


@shared.with_model_options
def cache(
    options: ModelOptions,
    action: Annotated[
        Action,
        typer.Argument(
            help="list: what is stored. why: how each model last started. clear: remove it all. "
            "verify: compare what is stored for MODEL with a new capture that takes no shortcut."
        ),
    ] = Action.list,
    model: shared.ModelArgument = None,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="The cache's folder, if not FXGRAFT_CACHE_DIR or the default.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    rules: shared.RulesOption = None,
    compiler: shared.CompilerOption = CompilerName.inductor,
) -> None:
    """List, clear or verify the cache, or say why the last start missed it."""
    failures: list[str] = []
    with as_usage_error(ValueError, OSError):
        store = Cache.of(folder or True)
        assert store is not None
        if store.folder.exists() and not store.folder.is_dir():
            raise UsageError(f"{store.folder} is not a folder")
        if action is not Action.verify:
            if model is not None:
                raise UsageError(f"`cache {action.value}` takes no model")
            data, text = {Action.list: _list, Action.why: _why, Action.clear: _clear}[action](store)
    if action is Action.verify:
        from fxgraft.cli.verify import verify

        verdict = verify(model, options, rules, compiler, store.folder)
        data, text, failures = dataclasses.asdict(verdict), str(verdict), verdict.failures
    typer.echo(json.dumps(data, indent=2) if as_json else text)
    raise typer.Exit(1 if failures else 0)


def _list(store: Cache) -> tuple[object, str]:
    kinds: dict[str, dict[str, int]] = {}
    for entry in store.entries():
        totals = kinds.setdefault(entry.kind, {"entries": 0, "bytes": 0})
        totals["entries"] += 1
        totals["bytes"] += entry.size
    used = sum(totals["bytes"] for totals in kinds.values())
    lines = [f"{store.folder}: {_size(used) if kinds else 'empty'}, of at most {_size(store.max_bytes)}"]
    lines += [
        f"{totals['entries']:7}  {_size(totals['bytes']):>9}  {_KINDS.get(kind, kind)}"
        for kind, totals in sorted(kinds.items())
    ]
    starts, why = _why(store)
    data = {"folder": str(store.folder), "bytes": used, "max_bytes": store.max_bytes, "kinds": kinds, "starts": starts}
    return data, "\n".join([*lines, "", why] if starts else lines)


def _why(store: Cache) -> tuple[object, str]:
    noted = outcomes.noted(store)
    lines = [f"{time.strftime('%F %T', time.localtime(note.time))}  {note.model}: {note.outcome}" for note in noted]
    return list(map(dataclasses.asdict, noted)), "\n".join(lines) or f"No start is noted in {store.folder}"


def _clear(store: Cache) -> tuple[object, str]:
    count = store.clear()
    return {"removed": count}, f"Removed {count} {'entry' if count == 1 else 'entries'} from {store.folder}"


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MB" if count >= 2**20 else f"{count / 2**10:.1f} kB"
