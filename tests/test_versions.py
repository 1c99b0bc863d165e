import pytest
import torch

import fxgraft as fg
from fxgraft._torch import versions


@pytest.mark.parametrize(("version", "recent"), [("2.11.0a0+git1", True), ("2.9.1+cpu", False), ("3.0.0", True)])
def test_a_build_counts_as_its_release(monkeypatch, version, recent):
    monkeypatch.setattr(torch, "__version__", version)
    assert versions.at_least(2, 11) == recent


def test_all_but_ops_and_queries_say_which_torch_they_need(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    for name in fg.__all__:
        if name in ("op", "Op", "check_op", "Verdict", "graph"):
            fg.__getattr__(name)
        else:
            with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, and this is 2\.5\.1"):
                fg.__getattr__(name)


@pytest.mark.skipif(versions.at_least(2, 11), reason="is about old releases")
def test_the_backend_by_name_says_so_too():
    with pytest.raises(ImportError, match=r"needs torch 2\.11"):
        torch.compile(torch.sin, backend="fxgraft")
