"""One start of two ranks runs every scenario of `scenarios.py`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
    pytest.skip("This torch has no gloo", allow_module_level=True)
pytest.importorskip("onnxruntime")

from distributed import scenarios


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": loopback}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", scenarios.__file__, folder],
        env=os.environ | environment | {"FXGRAFT_CACHE_DIR": str(folder / "cache")},
        capture_output=True,
        text=True,
    )
    return [json.loads(path.read_text()) for path in folder.glob("?.json")], done.stderr


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_scenario(name, outcomes):
    ranks, log = outcomes
    results = [each.get(name, log) for each in ranks]
    assert results == ["ok", "ok"], "\n".join(results) or log
