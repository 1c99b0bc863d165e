import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.


@pytest.fixture(autouse=True)
def _apart(tmp_path_factory, monkeypatch):
    """No test sees another's compiled functions or random state, or the user's cache."""
    monkeypatch.setenv("FXGRAFT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "fxgraft-cache"))
    torch.compiler.reset()
    torch.manual_seed(0)
