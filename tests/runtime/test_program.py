import gc

import pytest
import tiny
import torch
from torch import fx

import fxgraft as fg
from fxgraft.cache.store import Cache
from fxgraft.observer import Observer
from fxgraft.runtime.program import Program


class Keeps(Observer):
    def __init__(self):
        self.passes = []

    def after_pass(self, name, graph, post_grad):
        self.passes.append(name)

    def compiled(self, run, role):
        self.program = run

        def noting(inputs):
            self.inputs = list(inputs)
            return run(inputs)

        return noting


@torch.no_grad()
def compiled(compiler):
    seen = Keeps()
    result = fg.compile(tiny.Transformer(), fg.Backend(compiler=compiler).replace(observer=seen))(*tiny.ids())
    return seen, result


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@torch.no_grad()
def test_a_program_is_run_pickled_and_has_a_piece_swapped(compiler, tmp_path):
    seen, result = compiled(compiler)
    program = Program.loads(*seen.program.dumps(), Cache.of(tmp_path))
    torch.testing.assert_close(program(list(seen.inputs))[0], result)
    last = program.pieces[-1].code
    program.pieces[-1].code = lambda *args: [-value for value in last(*args)]
    torch.testing.assert_close(program(list(seen.inputs))[0], -result)


def test_a_program_holds_no_model_graph_or_observer():
    found = [compiled("eager")[0].program]
    for value in found:
        assert not isinstance(value, (torch.nn.Module, fx.Graph, fx.Node, Observer))
        if type(value).__module__.startswith("fxgraft") or type(value) in (dict, list, tuple):
            found += [part for part in gc.get_referents(value) if all(part is not known for known in found)]


def test_built_in_passes_are_observed_by_name():
    assert compiled("eager")[0].passes[-3:] == [
        "fxgraft.shared_heads",
        "fxgraft.sdpa_backends",
        "fxgraft.writes_in_place",
    ]
