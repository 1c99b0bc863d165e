import gc
import weakref

import pytest
import torch
from torch import nn

import fxgraft as fg

packs = []


class Packing:
    """Its packed code reads only its own copies of the weights."""

    def __init__(self, factor=1):
        self.factor = factor

    def supports(self, node):
        return not fg.graph.is_call(node, "aten::tanh")

    def compile(self, graph_module, example_inputs):
        for node in graph_module.graph.find_nodes(op="placeholder"):
            node.meta["weight"] = node.meta["weight"] and node.meta["val"].dim() == 2
        return graph_module

    def pack(self, code, weights):
        places = [at for at, node in enumerate(code.graph.find_nodes(op="placeholder")) if node.meta["weight"]]
        own = {at: weight.mul_(self.factor) for at, weight in zip(places, weights.values(), strict=True)}

        def run(*args):
            return code(*(own.get(at, arg) for at, arg in enumerate(args)))

        packs.append((list(weights), weakref.ref(run)))
        return run


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(72, 72), nn.Tanh()) for _ in range(3))).requires_grad_(False)


def backend(delegate, **options):
    return fg.Backend(offload=fg.Offload(delegate, min_block_size=1), **options)


def packed_by(compiled, model, rows=2):
    packs.clear()
    x = torch.randn(rows, 72)
    torch.testing.assert_close(compiled(x), model(x))
    return [names for names, _ in packs]


def test_each_layer_is_packed_once_by_name_and_again_when_it_changes(tmp_path):
    for is_warm in (False, True):
        model = layers()
        compiled = fg.compile(model, backend(Packing(), cache=tmp_path), dynamic={"input": {0: fg.Dim("rows", 2, 64)}})
        assert packed_by(compiled, model) == [["0.0.weight"], ["1.0.weight"], ["2.0.weight"]]
        assert packed_by(compiled, model, rows=5) == []
        model[1][0].weight.data.add_(0.1)
        model[2][0].bias.add_(1)
        assert packed_by(compiled, model) == [["1.0.weight"]]
        assert [start.warm for start in fg.starts(compiled)] == [is_warm]


def test_packed_code_goes_with_its_model():
    model, chosen = layers(), backend(Packing(), compiler="eager")
    assert len(packed_by(torch.compile(model, backend=chosen), model)) == 3
    del model
    gc.collect()
    assert [code() for _, code in packs] == [None] * 3


def test_a_check_blames_wrong_packing():
    args = (torch.randn(2, 72),)
    assert fg.check(layers(), args, backend=backend(Packing(), compiler="eager")).ok
    assert fg.check(layers(), args, backend=backend(Packing(2), compiler="eager")).blame.name == "delegate"


def test_pack_must_return_a_callable():
    delegate = Packing()
    delegate.pack = lambda code, weights: weights
    with pytest.raises(TypeError, match="pack of Packing must return a callable"):
        torch.compile(layers(), backend=backend(delegate, compiler="eager"))(torch.randn(2, 72))
