import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fxgraft.graph import OpSet, arguments, find, find_all, is_call, op_name

aten = torch.ops.aten


def capture(function, *args, dynamic=None):
    graphs = []
    torch.compiler.reset()
    torch.compile(function, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True, dynamic=dynamic)(*args)
    return graphs[0]


def adds(x, y):
    return torch.add(x, y) * x.add(y) * (x + 1) * aten.add(x, y) * aten.add.Tensor(x, y) * aten.add.Scalar(x, 2)


@pytest.fixture(scope="module", params=["captured", "aten"])
def graph(request):
    args = torch.ones(2), torch.ones(2)
    return capture(adds, *args) if request.param == "captured" else make_fx(adds)(*args)


@pytest.mark.parametrize("name", ["aten::add", "aten.add", "torch.ops.aten.add", aten.add, torch.add, torch.Tensor.add])
def test_a_packet_means_every_overload(graph, name):
    assert len(find_all(graph, name)) == 6
    assert {aten.add.Tensor, aten.add.Scalar} <= OpSet(name).overloads


@pytest.mark.parametrize("name", ["aten::add.Tensor", "aten.add.Tensor", "torch.ops.aten.add.Tensor", aten.add.Tensor])
def test_an_overload_means_itself(graph, name):
    assert len(find_all(graph, name)) == 5
    assert OpSet(name).overloads == {aten.add.Tensor}


def test_arithmetic_on_sizes_is_not_a_tensor_op():
    graph = capture(lambda x: x.new_ones(x.shape[0] + 1) + 1, torch.ones(3), dynamic=True)
    assert len(find_all(graph, operator.add)) == 2
    assert len(find_all(graph, "aten::add")) == 1


@pytest.mark.parametrize(
    "name",
    [F.scaled_dot_product_attention, "aten::scaled_dot_product_attention", aten.scaled_dot_product_attention.default],
)
def test_attention_called_as_a_builtin(name):
    graph = capture(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), torch.ones(1, 1, 2, 4))
    named = arguments(find(graph, name))
    assert named["is_causal"] is True and named["scale"] is None and named["query"].op == "placeholder"
    assert OpSet(name).overloads == {aten.scaled_dot_product_attention.default}


def test_python_wrappers_and_in_place_forms():
    def function(x):
        y = F.silu(F.silu(x), inplace=True)
        y += 1
        return F.softmax(y, dim=-1).view(2, 2).sum(0)

    graph = capture(function, torch.ones(4))
    assert [len(find_all(graph, f"aten::{name}")) for name in ("silu", "silu_", "add", "add_")] == [1, 1, 0, 1]
    assert arguments(find(graph, "aten::softmax.int"))["dim"] == -1
    assert arguments(find(graph, "aten::view.default"))["size"] == [2, 2]
    assert arguments(find(graph, "aten::sum.dim_IntList"))["keepdim"] is False


def test_a_function_of_the_user_with_an_aten_name_is_not_that_op(graph):
    def add(x, y):
        return x + y

    assert find_all(graph, add) == []
    assert not OpSet(add).overloads


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("aten::sofmax", "aten::softmax"), ("aten::add.Tnsor", "aten::add.Tensor"), ("relu", "aten::relu"), ("", "No op")],
)
def test_an_unknown_name_raises_with_the_nearest(name, nearest):
    with pytest.raises(ValueError, match=nearest):
        is_call(None, name)


def test_what_is_no_name_raises():
    with pytest.raises(TypeError, match="does not name an op"):
        OpSet([3])


def test_sets_combine_and_copy(graph):
    ops = copy.deepcopy(OpSet([OpSet("aten::mul"), aten.add.Scalar]))
    assert len(find_all(graph, ops)) == 6
    assert ops and not OpSet(())
    assert ops.names == ("aten::add.Scalar", "aten::mul")


def test_names_for_messages():
    named = [aten.add.Tensor, aten.relu.default, aten.add, F.linear, operator.getitem]
    assert list(map(op_name, named)) == [
        "aten::add.Tensor",
        "aten::relu",
        "aten::add",
        "aten::linear",
        "operator.getitem",
    ]
