import operator

import pytest
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.effects import with_effects
from torch._inductor import config
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

import fxgraft as fg
from fxgraft.graph import View, arguments, called_op, find, find_all, is_call, only_user, op_name, output

aten = torch.ops.aten


@fg.op("test_queries::store", mutates=["first", "second"])
def store(x: Tensor, first: Tensor, second: Tensor, scale: float = 2.0) -> Tensor:
    first.copy_(x * scale)
    second.copy_(-x)
    return x + 1


@fg.op("test_queries::zero_all", mutates=["xs", "extra"])
def zero_all(xs: list[Tensor], extra: Tensor | None = None) -> None:
    for each in xs:
        each.zero_()


def functional(function, *args, v2):
    with config.patch(enable_auto_functionalized_v2=v2), enable_python_dispatcher():
        return make_fx(dispatch_functionalize(function, FunctionalTensorMode()), tracing_mode="fake")(*args)


def value_of(node, graph_module, *args):
    interpreter = torch.fx.Interpreter(graph_module, garbage_collect_values=False)
    interpreter.run(*args)
    return interpreter.env[node]


def stores(x, a, b):
    return store(x, a, b), a + 0, b + 0


@pytest.mark.parametrize("v2", [False, True])
def test_a_wrapped_call_reads_like_a_direct_one(v2):
    args = torch.ones(2), torch.zeros(2), torch.zeros(2)
    graph = functional(stores, *args, v2=v2)
    node = find(graph, store, wrapped=True, required=True)
    assert ("v2" in node.target.name()) == v2
    assert called_op(node) is store.overload and op_name(node) == "test_queries::store"
    assert is_call(node, "test_queries::store") and is_call(node, node.target)
    assert not is_call(node, store, wrapped=False)
    x, a, b = graph.graph.find_nodes(op="placeholder")
    assert arguments(node) == {"x": x, "first": a, "second": b, "scale": 2.0}
    assert [value_of(output(node, key), graph, *args)[0] for key in (0, "first", "second")] == [2, 2, -1]
    assert output(node, -1) is output(node, "second")
    with pytest.raises(ValueError, match="does not write 'x'; it writes first, second"):
        output(node, "x")


def test_views_of_one_base():
    def function(x, cache):
        return store(x, cache[:2], cache[2::2]), cache + 0

    args = torch.ones(2), torch.zeros(6)
    graph = functional(function, *args, v2=True)
    node = find(graph, store)
    named, cache = arguments(node), graph.graph.find_nodes(op="placeholder")[1]
    for view, expected in ((named["first"], [0, 1]), (named["second"], [2, 4])):
        assert isinstance(view, View) and view.base is cache
        assert view.op(torch.arange(6), *view.args).tolist() == expected
    assert output(node, "first") is output(node, "second")
    assert value_of(output(node, "first"), graph, *args).tolist() == [2, 2, -1, 0, -1, 0]


@pytest.mark.parametrize("v2", [False, True])
def test_written_lists(v2):
    args = torch.ones(1), torch.ones(2)
    graph = functional(lambda a, b: (zero_all([a, b]), a + 0, b + 0)[1:], *args, v2=v2)
    node = find(graph, zero_all)
    assert arguments(node) == {"xs": graph.graph.find_nodes(op="placeholder"), "extra": None}
    assert value_of(output(node, "xs[1]"), graph, *args).tolist() == [0, 0]


def test_a_direct_call_that_writes():
    graph = make_fx(stores)(torch.ones(2), torch.zeros(2), torch.zeros(2))
    node = find(graph, store, wrapped=False)
    assert arguments(node)["scale"] == 2.0
    assert output(node, "first") is node.args[1]
    assert find(graph, store, wrapped=True) is None


def test_a_call_with_an_effect_token():
    graph = torch.fx.Graph()
    node = graph.call_function(with_effects, (graph.placeholder("token"), aten._print.default, "hello"))
    assert find_all(graph, "aten::_print", wrapped=True) == [node]
    assert arguments(node) == {"s": "hello"}


def test_what_is_absent_is_none_or_raises():
    module = make_fx(lambda x: x.sort()[0] * x)(torch.ones(2))
    module.graph.eliminate_dead_code()
    sort = find(list(module.graph.nodes), "aten::sort")
    assert only_user(sort) is output(sort, 0) is find(module.graph, operator.getitem)
    assert output(sort, 1) is None and find(module, "aten::relu") is None and not is_call(3, "aten::relu")
    with pytest.raises(LookupError, match="output 1"):
        output(sort, 1, required=True)
    with pytest.raises(LookupError, match="aten::relu"):
        find(module, "aten::relu", required=True)
    with pytest.raises(LookupError, match="2 users"):
        only_user(sort.args[0])
