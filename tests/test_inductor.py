"""Our passes on stock Inductor."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from processes import forked
from torch._inductor import config
from torch._inductor.scheduler import Scheduler
from watching import barrier

import fxgraft as fg

FACTOR = 2.0


@fg.op("stock::marked")
def marked(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def scaled(gate, up):
    return marked(gate, up) * FACTOR


def program(x):
    return F.silu(x) * x


def test_the_cache_sees_a_change_to_a_global_that_a_rule_reaches(monkeypatch):
    options, x = fg.inductor.options([fg.Rule(fg.patterns.swiglu, scaled)]), torch.randn(5)
    for factor in (2.0, 3.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(program, options=options)(x), program(x) * factor)


def key(*passes):
    return fg.inductor.options(passes)["post_grad_custom_post_pass"].uuid()


def test_equal_passes_have_one_key():
    def build(factor):
        return fg.Rule(fg.patterns.swiglu, lambda gate, up: marked(gate, up) * factor)

    assert key(build(1), *fg.default_rules()) == key(build(1), *fg.default_rules()) is not None
    assert key(build(1)) != key(build(2))


def test_partition_rules_reach_the_scheduler_and_are_restored():
    reasons = []

    def look(nodes):
        reasons.extend(Scheduler.should_partition(node.scheduler, node) for node in nodes)
        return nodes

    with fg.inductor.partition_rules(["watching::barrier"]):
        with fg.inductor.partition_rules([]):
            assert config.custom_should_partition_ops == ["watching::barrier.default"]
        options = {"_post_fusion_custom_pass": look, "fx_graph_cache": False}
        torch.compile(lambda x: barrier(x), options=options)(torch.ones(3))
    assert any("custom partition op" in str(reason) for reason in reasons)
    assert config.custom_should_partition_ops == []
    assert fg.inductor.options(cudagraph_split_at=[barrier]) == {
        "custom_should_partition_ops": ["watching::barrier.default"]
    }
    assert fg.inductor.options() == {}


@pytest.mark.parametrize("op", ["aten::add", F.silu, "aten::mm", F.scaled_dot_product_attention])
def test_an_op_that_inductor_lowers_is_refused(op):
    with pytest.raises(ValueError, match=r"lowers aten::.* itself"):
        fg.inductor.partition_rules([op])


def test_options_keep_their_key_when_pickled():
    factor = 2
    passes = [fg.Rule(fg.patterns.swiglu, lambda gate, up: scaled(gate, up) * factor), *fg.default_rules()]
    options = fg.inductor.options([*passes, *fg.int8_rules()], cudagraph_split_at=[barrier])
    again = pickle.loads(pickle.dumps(options))
    assert again.keys() == options.keys()
    assert again["post_grad_custom_post_pass"].uuid() == options["post_grad_custom_post_pass"].uuid() is not None


SPAWNING = """
import multiprocessing, torch, fxgraft as fg

@fg.op("spawned::shifted")
def shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by

def work(options):
    print(torch.compile(lambda x: x.sin(), options=options)(torch.zeros(1)).item())

if __name__ == "__main__":
    amount = 3.0
    def helper(x, again=True):
        return helper(x, False) if again else shifted(x, amount)
    options = fg.inductor.options([fg.Rule(lambda x: torch.ops.aten.sin(x), lambda x: helper(x))])
    multiprocessing.get_context("spawn").Process(target=work, args=(options,)).start()
"""


def test_options_reach_a_spawned_worker(tmp_path):
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    done = forked(script)
    assert done.stdout.strip() == "3.0", done.stderr
