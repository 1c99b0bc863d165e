"""Pieces for a GPU. A CPU piece that gets no build of ours goes the same way through the cache."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fxgraft as fg
from fxgraft._torch import fakes
from fxgraft.compilers.inductor import builds, compiler


@pytest.mark.parametrize(("device", "rounds"), [("cpu", True), ("cuda", False)])
def test_only_a_cpu_is_told_to_round_as_eager_does_and_no_piece_is_captured_alone(device, rounds):
    with fakes.new_mode():
        x = torch.empty(4, dtype=torch.bfloat16, device=device)
    entries = compiler._entries_for(make_fx(torch.sin, tracing_mode="fake")(x), {"triton.cudagraphs": True}, "key")
    assert (entries.get("emulate_precision_casts", False), entries["triton.cudagraphs"]) == (rounds, False)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "scheduler_hook", lambda *args: None)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 3))

    def start(**options):
        fast = fg.compile(model, fg.Backend(cache=tmp_path, tune=False, **options), dynamic=True)
        with torch.no_grad():
            for x in torch.randn(2, 4), torch.randn(5, 4):
                torch.testing.assert_close(fast(x), model(x))
        (only,) = fg.starts(fast)
        return only

    return start


def test_a_piece_is_stored_whole_and_one_that_does_not_load_is_a_miss(start, tmp_path, monkeypatch):
    from torch._inductor.codecache import FxGraphCache

    assert start().not_stored is None
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "empty"))
        assert start().warm

    def refuse_once(*args):
        monkeypatch.setattr(FxGraphCache, "cache_hit_post_compile", stock)
        raise RuntimeError("device kernel image is invalid")

    stock = FxGraphCache.cache_hit_post_compile
    monkeypatch.setattr(FxGraphCache, "cache_hit_post_compile", refuse_once)
    again = start()
    assert not again.warm and "image is invalid" in str(again) and again.not_stored is None


def test_a_piece_that_inductor_has_not_cached_is_not_stored(start):
    assert "FX graph cache" in start(inductor_config={"fx_graph_cache": False}).not_stored
