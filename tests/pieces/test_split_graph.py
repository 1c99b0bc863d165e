"""`fg.split_graph` on its own."""

import copy

import pytest
import torch
from spanning import PROGRAMS, autocast_spans, call, grad_mode_spans, shape_is_kept
from torch.fx.experimental.proxy_tensor import make_fx
from watching import barrier, scale_

import fxgraft as fg


def split_captured(program, args, dynamic=False, each_child=lambda child: child):
    modules = []

    def backend(module, inputs):
        code = module.code
        outer = fg.split_graph(module, [barrier, scale_])
        assert module.code == code
        modules.append(outer)
        for child in outer.children():
            assert not fg.graph.find(child, [barrier, scale_])
            child.forward = each_child(child.forward)
        return outer

    return torch.compile(program, backend=backend, dynamic=dynamic, fullgraph=True)(*args), modules[0]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_captured_graph(program, dynamic):
    def standing_alone(forward):
        """Checks what a compiler of one child needs: plain values in and out, and no mode left changed."""

        def run(*args):
            modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
            results = forward(*args)
            assert modes == (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)
            assert all(isinstance(each, (torch.Tensor, int)) for each in (*args, *results))
            return results

        return run

    args = call(3)
    torch.manual_seed(1)
    expected = program(*copy.deepcopy(args))
    torch.manual_seed(1)
    actual, outer = split_captured(program, args, dynamic, standing_alone)
    torch.testing.assert_close(actual, expected)
    assert fg.graph.find(outer, barrier)


def test_modes_hold_in_each_child():
    (result, frozen), _ = split_captured(grad_mode_spans, call(3))
    assert (result.requires_grad, frozen.requires_grad) == (True, False)
    (low, high), _ = split_captured(autocast_spans, call(3))
    assert (low.dtype, high.dtype) == (torch.bfloat16, torch.float32)


def test_a_view_of_written_storage_does_not_cross():
    def program(x):
        base = x.sin()
        row = base[0]
        row.add_(barrier(x)[1])
        return base * 2

    _, outer = split_captured(program, (torch.ones(3, 4),))
    assert [tuple(each.shape) for each in outer.piece_0(torch.ones(3, 4))] == [(3, 4)]


@pytest.mark.parametrize(
    "trace", [lambda f, args: make_fx(f, tracing_mode="symbolic")(*args), lambda f, args: torch.fx.symbolic_trace(f)]
)
def test_other_traces(trace):
    args = call(3)
    outer = fg.split_graph(trace(shape_is_kept, args), "watching::barrier")
    assert len(list(outer.children())) == 2
    torch.testing.assert_close(outer(*args), shape_is_kept(*args))


def test_submodules_and_parameters_go_with_their_piece():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.scale = torch.nn.Sequential(torch.nn.Linear(6, 6)), torch.nn.Parameter(torch.randn(6))

        def forward(self, x):
            return self.first(torch.relu(self.first(x)) * self.scale)

    model, x = Model(), torch.randn(2, 6)
    outer = fg.split_graph(torch.fx.symbolic_trace(model), [torch.relu])
    torch.testing.assert_close(outer(x), model(x))
    assert set(outer.parameters()) == set(model.parameters())


def test_an_exported_module_is_called_as_before():
    class Model(torch.nn.Module):
        def forward(self, pair, *, shift):
            return {"sum": (pair[0] + pair[1]).relu() + shift}

    args, kwargs = ((torch.randn(3), torch.randn(3)),), {"shift": torch.randn(3)}
    exported = torch.export.export(Model(), args, kwargs).module()
    torch.testing.assert_close(fg.split_graph(exported, "aten::relu")(*args, **kwargs), exported(*args, **kwargs))
