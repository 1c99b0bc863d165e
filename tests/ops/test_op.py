import copy
import pickle

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fxgraft as fg


def double(x: Tensor) -> Tensor:
    return x * 2


def through_numpy(x: Tensor) -> Tensor:
    return torch.from_numpy(np.sin(x.numpy()))


def packet(name):
    return getattr(torch.ops.test_ops, name.partition("::")[2])


def targets(graph_module):
    return [node.target for node in graph_module.graph.nodes if node.op == "call_function"]


def test_it_is_one_node_to_every_tracer(name):
    op, x, graphs = fg.op(name)(double), torch.ones(2), []
    assert op(x).tolist() == packet(name)(x).tolist() == op(x=x).tolist() == [2, 2]
    torch.compile(lambda x: op(x), backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)(x)
    graphs += [make_fx(lambda x: op(x), tracing_mode=mode)(x) for mode in ("real", "symbolic")]
    graphs.append(torch.fx.symbolic_trace(lambda x: op(x)))
    assert [targets(each) for each in graphs] == [[op.overload]] * 4
    assert fg.graph.find(graphs[0], op) is not None


def test_copies_are_the_op_itself(name):
    op = fg.op(name)(double)
    assert copy.deepcopy(op) is pickle.loads(pickle.dumps(op)) is fg.ops.lookup(op.overload) is op
    assert fg.ops.lookup(torch.ops.aten.add.Tensor) is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_the_latest_kernel_that_applies_runs(name, mode):
    op = fg.op(name)(double)
    with mode():
        assert op(torch.ones(1)) == 2
        op.kernel("cpu", when=lambda x: x.dtype == torch.float32)(lambda x: x * 3)
        op.kernel("CPU", when=lambda x: len(x) > 1, name="long")(lambda x: x * 4)
        op.kernel("cuda")(lambda x: x * 5)
        assert [op(x)[0] for x in (torch.ones(1).double(), torch.ones(1), torch.ones(2))] == [2, 3, 4]
        assert [each.name for each in op.applicable(torch.ones(2))] == ["long", "cpu_0"]


def test_a_pinned_twin_prefers_its_kernel(name):
    op = fg.op(name)(double)
    op.kernel("cpu", when=lambda x: len(x) > 1)(lambda x: x * 3)
    twin = op.pinned(op.kernels[0])
    op.kernel("cpu")(lambda x: x * 4)
    assert twin is op.pinned(op.kernels[0])
    assert [twin(torch.ones(2))[0], twin(torch.ones(1))[0], op(torch.ones(2))[0]] == [3, 4, 4]
    assert torch.compile(lambda x: twin(x), backend="aot_eager", fullgraph=True)(torch.ones(2))[0] == 3


def test_a_body_for_one_device(name):
    op = fg.op(name, device="PrivateUse1")(double)
    with pytest.raises(NotImplementedError, match=r"no kernel .* CPU.* PrivateUse1"):
        op(torch.ones(1))
    assert op(torch.ones(3, device="meta")).shape == (3,)
    assert fg.op(name, device="cpu")(double)(torch.ones(1)) == 2


def test_an_op_with_no_tensor_argument(name):
    @fg.op(name)
    def filled(size: int, device: torch.device) -> Tensor:
        return torch.zeros(size, device=device)

    filled.kernel("cpu")(lambda size, device: torch.ones(size))
    assert filled(2, torch.device("cpu")).tolist() == [1, 1]
    compiled = torch.compile(lambda x: x + filled(len(x), x.device), backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [2, 2]


def test_the_short_way_skips_nothing_that_the_dispatcher_would_do(name):
    op, seen = fg.op(name)(double), []
    op.kernel("cpu")(lambda x: torch.from_numpy(x.numpy() * 2))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.tensor([1 + 1j])
    assert op(x) == 2 + 2j
    assert op(x.conj()) == 2 - 2j
    with Watch():
        op(x)
    assert seen == [op.overload]
    assert torch.vmap(op)(torch.ones(2, 1)).tolist() == [[2], [2]]


def test_a_body_that_needs_data_asks_for_a_fake(name):
    op, x = fg.op(name)(through_numpy), torch.ones(2)
    with pytest.raises(Exception, match="give the op fake="):
        torch.compile(lambda x: op(x), backend="eager")(x)
    op = fg.op(name, fake=lambda x: torch.empty_like(x))(through_numpy)
    torch.testing.assert_close(torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)(x), x.sin())


def test_a_body_that_reads_a_number_compiles(name):
    @fg.op(name)
    def scale(x: Tensor, by: Tensor) -> Tensor:
        return x * by.item()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(lambda x: scale(x, x.sum()), backend="aot_eager", fullgraph=True)
        assert compiled(torch.ones(2)).tolist() == [2, 2]


def test_an_output_that_aliases_an_input_is_not_compiled(name):
    @fg.op(name)
    def flat(x: Tensor) -> Tensor:
        return x.reshape(-1)

    with pytest.raises(Exception, match="aliases 'x'"):
        torch.compile(lambda x: flat(x), backend="eager")(torch.ones(2, 2))


def test_writes_bump_versions_and_survive_compiling(name):
    @fg.op(name, mutates=["out", "more"])
    def fill(out: Tensor, value: float, more: list[Tensor] | None = None) -> None:
        for each in [out, *(more or ())]:
            each.numpy()[...] = value

    @fg.op(f"{name}_one", mutates="out")
    def zero(out: Tensor) -> None:
        out.numpy()[...] = 0

    weight, x, y = torch.ones(2, requires_grad=True), torch.ones(2), torch.ones(2)
    for write in (lambda: fill(x, 2.0), lambda: fill(y, 2.0, [x]), lambda: zero(x)):
        loss = (weight * x).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        made_there = torch.ones(2)
        zero(made_there)
    assert not made_there.any()
    torch.compile(lambda x: zero(x.add_(7)[1:]), backend="aot_eager", fullgraph=True)(x)
    assert x.tolist() == [7, 0]


@pytest.mark.parametrize(("autocast", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_autocast_is_the_same_eagerly_and_compiled(name, autocast, dtype):
    @fg.op(name, autocast=autocast)
    def product(x: Tensor, y: Tensor) -> Tensor:
        return x @ y

    x = torch.randn(2, 2, requires_grad=True)
    found = []
    for function in (product, torch.compile(lambda x, y: product(x, y), backend="aot_eager", fullgraph=True)):
        with torch.autocast("cpu", torch.bfloat16):
            result = function(x, x.detach())
        found.append((result, *torch.autograd.grad(result.sum(), x)))
        assert result.dtype == dtype
    torch.testing.assert_close(*found)


def test_tags_and_a_library():
    library = torch.library.Library("test_library", "DEF")
    op = fg.op("double", library=library, tags=[torch.Tag.pointwise])(double)
    overload = torch.ops.test_library.double.default
    assert torch.Tag.pointwise in overload.tags and overload(torch.ones(1)) == 2
    with pytest.raises(ValueError, match="outside the namespace"):
        fg.op("other::double", library=library)
    library._destroy()
    assert not hasattr(torch.ops.test_library, "double")
    for handle in (op, overload):
        with pytest.raises(RuntimeError, match="no longer registered"):
            handle(torch.ones(1))


def test_bad_registrations_name_the_cause(name):
    op = fg.op(name)(double)
    for error, message, attempt in [
        (ValueError, "namespace::name", lambda: fg.op("bare")),
        (TypeError, "needs a name", lambda: fg.op(double)),
        (ValueError, "not made by fg.op", lambda: fg.op("aten::relu")(double)),
        (ValueError, "neither a device type", lambda: op.kernel("gpu")),
        (ValueError, "fake=", lambda: op.kernel("meta")),
        (TypeError, "needs a device", lambda: op.kernel(double)),
        (TypeError, r"a kernel must take .*\(x\)", lambda: op.kernel("cpu")(lambda x, y: x)),
        (TypeError, "when= must take", lambda: op.kernel("cpu", when=lambda: True)(double)),
        (TypeError, "fake= must take", lambda: fg.op(name, fake=lambda: None)(double)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    assert op(torch.ones(1)) == 2
