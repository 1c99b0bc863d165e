"""`fxgraft cache verify`."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import fxgraft as fg
from fxgraft.cli.check import backend_for
from fxgraft.cli.errors import UsageError
from fxgraft.cli.models import load_model
from fxgraft.cli.options import CompilerName, ModelOptions
from fxgraft.cli.progress import progress
from fxgraft.errors import headline
from fxgraft.testing.calls.workload import Workload
from fxgraft.testing.oracle import Oracle
from fxgraft.testing.values.tolerance import Tolerance


@dataclass(frozen=True)
class Verification:
    """A verification says what was compared with a capture that takes no shortcut, and what differs."""

    model: str
    ok: bool
    verified: str
    layers_reused: int
    failures: list[str]

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "FAILED"
        return "\n".join(
            [f"{self.model}: {verdict}. {self.verified}; {self.layers_reused} layers reused", *self.failures]
        )


def verify(
    name: str | None, options: ModelOptions, rules: Path | None, compiler: CompilerName, folder: Path
) -> Verification:
    """Verify the model's stored capture. If it has none, store one in a temporary folder and verify that."""
    with progress() as step, torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        backend = backend_for(rules, compiler, None).replace(cache=folder)
        step(f"Loading {name or 'the built-in transformer'}", logged=False)
        loaded = load_model(name, options)
        workload = Workload(loaded.model, [(loaded.args, loaded.kwargs)], grad=False)
        try:
            workload.eager()
        except Exception as error:
            raise UsageError(f"{loaded.name} fails without compiling: {headline(error)}") from error
        step("Capturing with and without shortcuts")
        oracle = Oracle(workload, backend, None, Tolerance())
        faults = [*oracle.of_layer_reuse(always=True), *oracle.of_warm_starts()]
        verified = "Verified the stored capture"
        if not oracle.stored:
            step("Storing a capture")
            fast = fg.compile(loaded.model, backend.replace(cache=scratch))
            list(workload.run(fast))
            faults += Oracle(workload, backend.replace(cache=scratch), None, Tolerance()).of_warm_starts()
            obstacle = next((start.not_stored for start in fg.starts(fast)), "there is no graph")
            verified = f"No capture can be stored, because {obstacle}" if obstacle else "Verified a new capture"
            verified += "" if obstacle else f", because {'; '.join(dict.fromkeys(oracle.misses))}"
    return Verification(loaded.name, not faults, verified, oracle.reused, list(dict.fromkeys(map(str, faults))))
