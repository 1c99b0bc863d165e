"""Running a Python program in another process, which has imported nothing of fxgraft's.

`forked` saves the seconds that importing torch takes. Its processes share their addresses and hash seed, so one that
reads what another has stored should be `fresh`.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

FORK_SERVER = multiprocessing.get_context("forkserver")
_PRELOADED = "torch._inductor.compile_fx", "torch._inductor.codegen.cpp", "transformers.models.llama.modeling_llama"
FORK_SERVER.set_forkserver_preload([*_PRELOADED, "pytest"])


def fresh(script, *arguments, cwd=None, **variables):
    command = [sys.executable, *map(str, [script, *arguments])]
    return subprocess.run(command, cwd=cwd, env=_environment(variables), capture_output=True, text=True)


def forked(script, *arguments, cwd=None, **variables):
    """Do what `fresh` does. Variables that torch reads as it is imported have no effect."""
    command = [str(word) for word in (script, *arguments)]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = FORK_SERVER.Process(target=_run, args=(command, cwd, _environment(variables), outputs))
        process.start()
        process.join()
        return subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in outputs))


def cold_then_warm(folder, source, *arguments):
    """Run a script twice with an empty cache, and return what it has printed each time."""
    (script := folder / "script.py").write_text(source)
    runs = [run(script, *arguments, FXGRAFT_CACHE_DIR=folder / "cache") for run in (forked, fresh)]
    assert not any(done.returncode for done in runs), "\n".join(done.stderr for done in runs)
    return [done.stdout.strip() for done in runs]


def _environment(variables):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}


def _run(command, cwd, environment, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd or ".")
    gc.freeze()
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).absolute().parent))
    runpy.run_path(command[0], run_name="__main__")
