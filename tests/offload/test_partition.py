import itertools

import pytest
import tiny
import torch
import torch.nn.functional as F
from mocks import Mock, offloaded
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from watching import barrier, tensors

import fxgraft as fg
from fxgraft.offload import OffloadError, coverage

aten = torch.ops.aten


def chain(x):
    return x.sin().cos().exp().tanh().neg().abs()


def interleaved(x, y):
    a = x.sin().tanh().cos()
    b = y.sin().tanh().cos()
    return a + b


def shape(blocks):
    return [(block.name, block.ops) for block in blocks]


def plan(program, *args, delegate=None, **options):
    module = make_fx(program, tracing_mode="fake")(*args)
    return fg.Offload(delegate or Mock(but=["aten::tanh"]), **options).plan(module)


def test_a_small_block_stays_in_torch_and_says_why():
    blocks = plan(chain, *tensors(4))
    assert shape(blocks) == [("Mock", 3), ("PyTorch", 3)]
    assert "aten::tanh" in blocks[1].reasons[0] and "not supported" in blocks[1].reasons[0]
    assert all("min_block_size" in each for each in blocks[1].reasons[1:])
    assert shape(plan(chain, *tensors(4), min_block_size=2)) == [("Mock", 3), ("PyTorch", 1), ("Mock", 2)]


def test_views_and_getitems_are_no_compute_ops():
    assert shape(plan(lambda x: x.t().sort()[0].view(2, 2, 4)[0].exp(), *tensors((4, 4)))) == [("PyTorch", 2)]


def test_global_finds_fewer_blocks_than_fast():
    fast, fewest = (plan(interleaved, *tensors(4, 4), min_block_size=1, strategy=each) for each in ("fast", "global"))
    assert len(fast) == 5
    assert shape(fewest) == [("Mock", 2), ("PyTorch", 2), ("Mock", 3)]


def test_global_offloads_more_ops_even_if_that_takes_more_blocks():
    def program(x, y):
        return ((x + 1).tanh() + (y + x).tanh()).relu()

    fast, best = (plan(program, *tensors(4, 4), min_block_size=2, strategy=name) for name in ("fast", "global"))
    assert shape(fast) == [("PyTorch", 4), ("Mock", 2)]
    assert shape(best) == [("Mock", 2), ("PyTorch", 2), ("Mock", 2)]


def test_global_moves_a_spare_call_to_a_block_that_is_too_small():
    def program(x):
        return x.sin().cos().tanh().exp(), x.neg()

    blocks = plan(program, *tensors(4), min_block_size=2, strategy="global")
    assert shape(blocks) == [("Mock", 2), ("PyTorch", 1), ("Mock", 2)]


def test_plan_compiles_nothing_and_leaves_the_graph():
    module, delegate = make_fx(chain)(*tensors(4)), Mock()
    before = str(module.graph)
    (block,) = fg.Offload(delegate).plan(module)
    assert block.delegate is delegate and not delegate.compiled and str(module.graph) == before
    (x,) = tensors(4)
    assert torch.equal(block.graph(x)[0], chain(x))


def test_plan_takes_an_exported_program_and_a_graph_without_values():
    class Everything(Mock):
        def supports(self, node):
            return node.target != "tanh"

    exported = torch.export.export(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), tensors((2, 4)))
    assert coverage(fg.Offload(Mock(), min_block_size=1).plan(exported.module())) == 1
    assert shape(fg.Offload(Everything(), 1).plan(fx.symbolic_trace(chain))) == [
        ("Mock", 3),
        ("PyTorch", 1),
        ("Mock", 2),
    ]


@pytest.mark.parametrize("op", ["aten::tanh", "aten.tanh.default", aten.tanh, aten.tanh.default, torch.tanh])
def test_keep_in_torch_takes_any_spelling(op):
    blocks = plan(chain, *tensors(4), delegate=Mock(), keep_in_torch=[op], min_block_size=1)
    assert shape(blocks) == [("Mock", 3), ("PyTorch", 1), ("Mock", 2)]
    assert "keep_in_torch" in blocks[1].reasons[0]


@pytest.mark.parametrize(
    ("kept", "lowered"),
    [(F.linear, "addmm"), ("aten::layer_norm", "native_layer_norm"), ("aten::softmax", "_softmax")],
)
def test_keep_in_torch_follows_an_op_through_lowering(kept, lowered):
    def program(x, weight, bias):
        return F.layer_norm(F.linear(x.sin(), weight, bias).exp(), [4]).softmax(-1).cos()

    args = tensors((2, 4), (4, 4), 4)
    blocks = offloaded(program, args, delegate=Mock(), keep_in_torch=[kept], min_block_size=1).blocks
    assert [cause.op.split(".")[0] for block in blocks for cause in block.causes] == [f"aten::{lowered}"]


def test_require_full_ignores_the_block_size():
    assert shape(offloaded(torch.exp, tensors(4), delegate=Mock(), require_full=True).blocks) == [("Mock", 1)]


def test_require_full_lists_each_op_with_its_source_line():
    def program(x):
        y = barrier(x.exp())
        return y.sin()

    with pytest.raises(Exception, match=r"(?s)OffloadError.*watching::barrier.*test_partition.py:\d+.*y = barrier"):
        offloaded(program, tensors(4), delegate=Mock(), require_full=True)
    with pytest.raises(OffloadError, match="aten::tanh"):
        plan(chain, *tensors(4), require_full=True)


def test_delegates_are_asked_in_order_and_a_small_block_goes_to_the_next():
    first, second = Mock(only=["aten::sin", "aten::cos", "aten::exp", "aten::abs"], name="First"), Mock(name="Second")
    assert shape(offloaded(chain, tensors(4), delegate=[first, second]).blocks) == [("First", 3), ("Second", 3)]
    assert first.calls == second.calls == 1


def test_what_is_left_goes_to_the_backends_compiler():
    seen = []

    def compiler(module, inputs):
        seen.extend(node.target for node in module.graph.nodes if node.op == "call_function")
        return module

    offloaded(chain, tensors(4), delegate=Mock(but=["aten::tanh"]), min_block_size=1, backend={"compiler": compiler})
    assert seen == [aten.tanh.default]


def test_repeated_blocks_are_compiled_once():
    counts = []
    for layers in (3, 6):
        delegate, model = Mock(), tiny.Transformer(layers).requires_grad_(False)
        offloaded(model, tiny.ids(), delegate=delegate, keep_in_torch=["aten::silu"])
        assert delegate.calls == layers + 1
        counts.append(len(delegate.compiled))
    assert counts == [3, 3]


class Failing(Mock):
    def compile(self, graph_module, example_inputs):
        if fg.graph.find(graph_module, "aten::sin"):
            raise ValueError("out of registers")
        return super().compile(graph_module, example_inputs)


def test_a_block_that_fails_to_compile_falls_back_with_the_reason():
    blocks = offloaded(chain, tensors(4), delegate=Failing(but=["aten::tanh"]), min_block_size=1).blocks
    assert shape(blocks) == [("PyTorch", 4), ("Mock", 2)]
    assert "ValueError: out of registers" in blocks[0].reasons[0]
    assert shape(offloaded(chain, tensors(4), delegate=[Failing(), Mock(name="Next")]).blocks) == [("Next", 6)]
    with pytest.raises(Exception, match=r"require_full=True.*out of registers"):
        offloaded(chain, tensors(4), delegate=Failing(), require_full=True)


@pytest.mark.parametrize(
    ("code", "message"), [(lambda x: (x, x), "has 1 results"), (lambda x: [x[1:]], r"returned the shape \[3\]")]
)
def test_results_of_the_wrong_form_name_the_delegate(code, message):
    delegate = Mock()
    delegate.compile = lambda graph_module, example_inputs: code
    with pytest.raises(RuntimeError, match=f"Mock {message}"):
        offloaded(chain, tensors(4), delegate=delegate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delegate": []}, "at least one"),
        ({"delegate": Mock}, r"write Mock\(\)"),
        ({"delegate": object()}, "has no supports"),
        ({"strategy": "best"}, "'fast' or 'global'"),
        ({"min_block_size": -1}, "min_block_size"),
        ({"keep_in_torch": ["aten::tahn"]}, "aten::tanh"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fg.Offload(**{"delegate": Mock()} | arguments)


def test_planning_asks_about_each_node_once():
    graph, asked = fx.Graph(), []
    x = graph.placeholder("x")
    for op in itertools.islice(itertools.cycle([aten.exp, aten.sin, aten.cos, aten.tanh]), 4000):
        x = graph.call_function(op.default, (x,))
    graph.output(x)
    delegate = Mock()
    delegate.supports = lambda node: asked.append(node) or node.target is not aten.tanh.default
    assert len(fg.Offload(delegate, strategy="global").plan(fx.GraphModule({}, graph))) == 2000
    assert len(asked) == 4000
