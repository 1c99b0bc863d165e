"""Rules, kernels, passes, compilers and delegates broken on purpose. Each must be caught, named and reproduced."""

import ctypes
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import forked
from testing.small_model import build, check, innocents, rms_norm
from torch import Tensor

import fxgraft as fg

aten = torch.ops.aten
BF16, F16 = torch.bfloat16, torch.float16


def assert_blamed(report, name, tmp_path, saying=""):
    assert not report.ok
    assert report.blame.name == name, str(report)
    assert saying in report.blame.reason
    assert not any(
        f"rule {innocent} " in each for each in report.failures for innocent in {"swiglu", "shifted"} - {name}
    )
    script = tmp_path / "repro.py"
    script.write_text(report.blame.repro, encoding="utf-8")
    assert "raise AssertionError" not in report.blame.repro, "the script must find the fault, not announce it"
    assert report.blame.repro.count("\n") < 80
    assert "torch.ops.broken" not in report.blame.repro
    with pytest.raises(RuntimeError if "raised" in saying else AssertionError):
        runpy.run_path(str(script))


def between_innocents(broken, dtype=torch.float32, **sizes):
    first, last = innocents()
    return check(*build(dtype, **sizes), first, broken, last)


def with_nan(x, weight, eps):
    y = rms_norm(x, weight, eps)
    return torch.where(y > 2.5, torch.nan, y)


RULES = {
    "wrong epsilon": (lambda x, weight, eps: rms_norm(x, weight, 1e-6), torch.float32),
    "epsilon outside the root": (
        lambda x, weight, eps: weight * x / (x.square().mean(-1, keepdim=True).sqrt() + eps),
        torch.float32,
    ),
    "dropped weight": (lambda x, weight, eps: rms_norm(x, torch.ones_like(weight), eps), torch.float32),
    "weight plus one": (lambda x, weight, eps: rms_norm(x, 1 + weight, eps), BF16),
    "off by 1%": (lambda x, weight, eps: rms_norm(x, weight, eps) * 1.01, torch.float32),
    "off by 1% in bfloat16": (lambda x, weight, eps: (rms_norm(x.float(), weight, eps) * 1.01).to(x.dtype), BF16),
    "off by 1% in float16": (lambda x, weight, eps: rms_norm(x, weight, eps) * 0.99, F16),
    "mean taken off": (lambda x, weight, eps: F.layer_norm(x, x.shape[-1:], weight, None, eps), BF16),
    "wrong dimension": (
        lambda x, weight, eps: weight * x * torch.rsqrt(x.square().mean(0, keepdim=True) + eps),
        torch.float32,
    ),
    "float32 computed in float16": (lambda x, weight, eps: rms_norm(x.half(), weight, eps), torch.float32),
    "a stray NaN": (with_nan, torch.float32),
}


@pytest.mark.parametrize("name", RULES)
def test_broken_rule(name, tmp_path):
    replacement, dtype = RULES[name]
    report = between_innocents(fg.Rule(fg.patterns.rms_norm, replacement, name="norm"), dtype)
    assert_blamed(report, "norm", tmp_path)
    assert report.blame.where.module == "layers.0.norm"
    assert report.matches == {"swiglu": 2, "norm": 2, "shifted": 2}


def test_swapped_operands(tmp_path):
    rule = fg.Rule(fg.patterns.swiglu, lambda gate, up: F.silu(up) * gate, name="swapped")
    assert_blamed(check(*build(), innocents()[1], rule), "swapped", tmp_path)


def norm_rule(kernel, when=None, **options):
    @fg.op("broken::norm", **options)
    def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight, eps)

    norm.kernel("cpu", when=when)(kernel)
    return fg.Rule(fg.patterns.rms_norm, norm, name="norm")


def only_in_bfloat16(x, weight, eps):
    return rms_norm(x, weight, eps if x.dtype == torch.float32 else 0.1)


def ignores_strides(x, weight, eps):
    return rms_norm(x.as_strided(x.shape, x.contiguous().stride()), weight, eps).contiguous()


def only_64_rows(x, weight, eps):
    y = rms_norm(x, weight, eps)
    y.view(-1, x.shape[-1])[64:] = 0
    return y


def drops_the_tail(x, weight, eps):
    y = rms_norm(x, weight, eps)
    y[-1, -1, -1] = x[-1, -1, -1]
    return y


def scribbles(x, weight, eps):
    y = rms_norm(x, weight, eps)
    x.mul_(2)
    return y


def scribbles_on_weight(x, weight, eps):
    y = rms_norm(x, weight, eps)
    weight.zero_()
    return y


def transposed(x, weight, eps):
    return rms_norm(x, weight, eps).transpose(0, 1).contiguous().transpose(0, 1)


def raises(x, weight, eps):
    raise RuntimeError("no such block size")


def in_numpy(x, weight, eps):
    return torch.from_numpy(x.numpy() / np.sqrt((x.numpy() ** 2).mean(-1, keepdims=True)))


class Scaled:
    def __call__(self, x, weight, eps):
        return rms_norm(x, weight, eps) * 1.01


class Opaque:
    """Like a kernel in C++, it has no source and works on memory that no op is seen to touch."""

    def __init__(self, scribbles):
        self.scribbles = scribbles

    def __call__(self, x, weight, eps):
        y = rms_norm(x, weight, eps)
        ctypes.memset((x if self.scribbles else y).data_ptr(), 0, 64)
        return y


KERNELS = {
    "wrong only in bfloat16": (only_in_bfloat16, {"dtype": BF16}, "off by"),
    "wrong only past some size": (only_64_rows, {"rows": 33}, "off by"),
    "one element wrong": (drops_the_tail, {}, "off by"),
    "a write not declared": (scribbles, {}, "does not declare"),
    "a write to the weight": (scribbles_on_weight, {}, "does not declare"),
    "other strides than the fake": (transposed, {}, "its fake says"),
    "another dtype than the fake": (lambda x, weight, eps: rms_norm(x, weight, eps).double(), {}, "its fake says"),
    "another shape than the fake": (lambda x, weight, eps: rms_norm(x, weight, eps)[0], {}, "its fake says"),
    "returns its input": (lambda x, weight, eps: x, {}, "returns memory"),
    "raises": (raises, {}, "raised RuntimeError: no such block size"),
    "written in NumPy": (in_numpy, {}, "off by"),
    "an object with no source": (Scaled(), {}, "off by"),
    "a result that no op shows": (Opaque(scribbles=False), {}, "off by"),
    "a write that no op shows": (Opaque(scribbles=True), {}, "does not declare"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_broken_kernel(name, tmp_path):
    kernel, options, saying = KERNELS[name]
    model, args = build(**options)
    weight, x = model.layers[0].norm.weight.clone(), args[0].clone()
    first, last = innocents()
    assert_blamed(check(model, args, first, norm_rule(kernel), last), "norm", tmp_path, saying)
    assert torch.equal(model.layers[0].norm.weight, weight) and torch.equal(args[0], x)


@pytest.mark.parametrize("raising", [False, True])
def test_an_alias_is_explained_whether_torch_warns_or_raises(raising, tmp_path):
    """Torch raises where the variable CI is set."""
    with torch._functorch.config.patch(error_on_custom_op_aliasing=raising):
        report = between_innocents(norm_rule(lambda x, weight, eps: x))
    assert_blamed(report, "norm", tmp_path, "returns memory")


@pytest.mark.parametrize("kernel", [only_in_bfloat16, only_64_rows, ignores_strides])
def test_such_kernels_pass_where_they_are_right(kernel):
    between_innocents(norm_rule(kernel)).assert_ok()


def test_wrong_only_on_strided_input(tmp_path):
    model, (x,) = build(layers=1)
    rule = norm_rule(ignores_strides, fake=lambda x, weight, eps: x.new_empty(x.shape))
    report = check(model, (x.transpose(0, 1).contiguous().transpose(0, 1),), *innocents(), rule)
    assert_blamed(report, "norm", tmp_path, "off by")


def test_wrong_only_in_one_layer(tmp_path):
    model, args = build(layers=4)
    model.layers[2].norm.weight[5] = 7
    rule = norm_rule(lambda x, weight, eps: rms_norm(x, weight.clamp(max=6), eps))
    report = check(model, args, *innocents(), rule)
    assert_blamed(report, "norm", tmp_path)
    assert report.blame.where.module == "layers.2.norm"
    assert "more places" not in report.failures[0]


def test_wrong_only_for_one_weight_in_memory(tmp_path):
    model, args = build()
    address = model.layers[1].norm.weight.data_ptr()
    rule = norm_rule(lambda x, weight, eps: rms_norm(x, weight, eps) + (weight.data_ptr() == address))
    report = check(model, args, *innocents(), rule)
    assert_blamed(report, "norm", tmp_path)
    assert report.blame.where.module == "layers.1.norm"


def test_an_earlier_kernel_that_tuning_may_pick(tmp_path):
    rule = norm_rule(only_in_bfloat16)
    rule.replacement.kernel("cpu")(rms_norm)
    program, args = (
        lambda x, weight: rms_norm(x, weight, 1e-5),
        (torch.randn(4, 8, dtype=BF16), torch.randn(8, dtype=BF16)),
    )
    check(program, args, rule).assert_ok()
    report = fg.check(program, args, backend=fg.Backend([rule], compiler="eager"))
    assert_blamed(report, "norm", tmp_path, "only_in_bfloat16, which tuning may pick")
    assert "0.1)" in report.blame.repro


def test_a_pass_that_writes_to_an_input(tmp_path):
    def in_place(graph):
        fg.graph.find(graph, "aten::mul").target = aten.mul_.Tensor

    assert_blamed(check(lambda x: x * 2 + 1, (torch.randn(4),), in_place), "in_place", tmp_path, "input 0 afterwards")


def test_wrong_only_in_a_later_call(tmp_path):
    model, args = build()
    report = check(model, args, norm_rule(only_64_rows), then=[((torch.randn(2, 40, 32),), {})], dynamic=True)
    assert_blamed(report, "norm", tmp_path)


def test_a_wrong_fake(tmp_path):
    rule = norm_rule(rms_norm, fake=lambda x, weight, eps: x.new_empty(x.shape[::-1]).permute(*range(x.dim())[::-1]))
    assert_blamed(between_innocents(rule), "norm", tmp_path, "its fake says")


def test_a_fault_that_the_output_hides(tmp_path):
    rule = fg.Rule(fg.patterns.rms_norm, lambda x, weight, eps: 2 * rms_norm(x, weight, eps), name="norm")
    report = check(lambda x, w: rms_norm(x, w, 1e-5).argmax(-1), (torch.randn(4, 8), torch.randn(8)), rule)
    assert_blamed(report, "norm", tmp_path)
    assert len(report.failures) == 1


def test_a_custom_op_of_torchs_own_kind(tmp_path):
    @torch.library.custom_op("broken::gated", mutates_args=())
    def gated(gate: Tensor, up: Tensor) -> Tensor:
        return gate.sigmoid() * up

    gated.register_fake(lambda gate, up: torch.empty_like(gate))
    report = check(*build(), fg.Rule(fg.patterns.swiglu, lambda gate, up: gated(gate, up), name="gated"))
    assert_blamed(report, "gated", tmp_path)
    assert "gate.sigmoid() * up" in report.blame.repro


def test_a_kernel_that_loses_its_write(tmp_path):
    @fg.op("broken::accumulate", mutates=["total"])
    def accumulate(total: Tensor, x: Tensor) -> None:
        total.add_(x.exp())

    accumulate.kernel("cpu")(lambda total, x: None)

    def pattern(total, x):
        total.add_(x.exp())

    report = check(pattern, (torch.zeros(4, 4), torch.randn(4, 4)), fg.Rule(pattern, accumulate, name="sum"))
    assert_blamed(report, "sum", tmp_path)


def test_a_rule_inside_a_branch(tmp_path):
    def program(x):
        return torch.cond(x.sum() > 0, lambda x: x.tanh() * x, lambda x: x.cos(), (x,))

    rule = fg.Rule(lambda x: x.tanh() * x, lambda x: x.sigmoid() * x, name="gate")
    assert_blamed(check(program, (torch.rand(4, 4),), rule), "gate", tmp_path)


def test_the_earlier_of_two_is_blamed(tmp_path):
    norm = fg.Rule(fg.patterns.rms_norm, RULES["off by 1%"][0], name="norm")
    gate = fg.Rule(fg.patterns.swiglu, lambda gate, up: gate * up, name="gate")
    report = check(*build(), gate, norm)
    assert_blamed(report, "gate", tmp_path)
    assert "rule norm" in report.failures[1]


def sigmoid_for_tanh(graph):
    fg.graph.find_all(graph, "aten::tanh")[-1].target = aten.sigmoid.default


def swaps_operands(graph):
    node = fg.graph.find(graph, "aten::sub")
    with graph.inserting_before(node):
        node.replace_all_uses_with(graph.call_function(aten.rsub.Scalar, node.args))
    graph.erase_node(node)


def changes_epsilon(graph):
    for node in fg.graph.find_all(graph, "aten::add"):
        if node.args[1] == 1e-5:
            node.update_arg(1, 1e-2)


def skips_an_op(graph):
    node = fg.graph.find(graph, "aten::tanh")
    node.replace_all_uses_with(node.args[0])


def loses_a_write(graph):
    graph.erase_node(fg.graph.find(graph, "aten::copy_"))


def pass_that_raises(graph):
    for node in fg.graph.find_all(graph, "aten::tanh"):
        node.meta["no such key"]


def uses_before_defining(graph):
    for node in fg.graph.find_all(graph, "aten::tanh"):
        for user in list(node.users)[:1]:
            if user.op != "output":
                user.append(node)


def leaves_a_stale_shape(graph):
    for node in fg.graph.find_all(graph, "aten::mean"):
        node.update_arg(1, [0])


def leaves_a_stale_dtype(graph):
    for node in fg.graph.find_all(graph, "aten::tanh"):
        node.target = aten.isnan.default


def drops_an_output(graph):
    graph.output_node().args = ((),)


PASSES = {
    sigmoid_for_tanh: "off by",
    swaps_operands: "off by",
    changes_epsilon: "off by",
    skips_an_op: "off by",
    loses_a_write: "afterwards",
    pass_that_raises: "KeyError",
    uses_before_defining: "before it has been defined",
    leaves_a_stale_shape: "stale shape",
    leaves_a_stale_dtype: "stale shape",
    drops_an_output: "0 outputs",
}


@pytest.mark.parametrize("broken", PASSES)
def test_broken_pass(broken, tmp_path):
    first, last = innocents()
    report = check(*build(), first, broken, last)
    assert_blamed(report, broken.__name__, tmp_path, PASSES[broken])
    assert report.blame.repro.count("= aten.") <= 8


def drowned(x):
    """The sum rounds away much of what comes before it."""
    return (x.tanh() * 0.5 + 16) - 16


def test_an_edit_that_later_rounding_hides(tmp_path):
    def a_little_more(graph):
        fg.graph.find(graph, "aten::mul").update_arg(1, 0.52)

    report = check(drowned, (torch.randn(32, 32, dtype=BF16),), a_little_more)
    assert_blamed(report, "a_little_more", tmp_path)
    assert len(report.failures) == 1


def test_a_kernel_that_a_pass_put_in_and_later_rounding_hides(tmp_path):
    @fg.op("broken::tanh")
    def tanh(x: Tensor) -> Tensor:
        return x.tanh()

    def inserts(graph):
        fg.graph.find(graph, "aten::tanh").target = tanh.overload

    tanh.kernel("cpu")(lambda x: x.tanh() * 1.02)
    assert_blamed(check(drowned, (torch.randn(32, 32, dtype=BF16),), inserts), "inserts", tmp_path)


def test_an_edit_that_is_made_up_for_is_right():
    def moves_a_factor(graph):
        first, second = fg.graph.find_all(graph, "aten::mul")
        first.update_arg(1, 1.5)
        second.update_arg(1, 4)

    check(lambda x: ((x * 3) @ x) * 2, (torch.randn(8, 8, dtype=BF16),), moves_a_factor).assert_ok()


def test_a_pass_is_placed_in_the_model_and_its_error_in_its_source():
    assert check(*build(), sigmoid_for_tanh).blame.where.module == "layers.1"
    assert check(*build(), pass_that_raises).blame.where.code == 'node.meta["no such key"]'


def test_a_pass_that_makes_an_output_alias_an_input(tmp_path):
    def drops_clones(graph):
        for node in fg.graph.find_all(graph, "aten::clone"):
            node.replace_all_uses_with(node.args[0])

    report = check(lambda x: (x.clone(), x + 1), (torch.randn(4),), drops_clones)
    assert_blamed(report, "drops_clones", tmp_path, "share memory")


def test_a_pass_that_breaks_only_the_backward(tmp_path):
    def wrong_derivative(graph):
        for node in fg.graph.find_all(graph, "aten::tanh_backward"):
            node.target = aten.sigmoid_backward.default

    report = check(lambda x: x.tanh() * 2, (torch.randn(4, 4, requires_grad=True),), wrong_derivative, grad=True)
    assert_blamed(report, "wrong_derivative", tmp_path)
    assert "the gradient of args[0]" in report.failures[-1]


def miscompile(module, inputs):
    for node in module.graph.nodes:
        if node.target is aten.tanh.default:
            node.target = aten.sin.default
    module.recompile()
    return module


def crash(module, inputs):
    if any(node.target is aten.tanh.default for node in module.graph.nodes):
        raise RuntimeError("cannot lower tanh")
    return module


class Runtime:
    def supports(self, node):
        return node.target in (aten.tanh.default, aten.sub.Tensor, aten.exp.default)

    compile = staticmethod(miscompile)


def test_a_wrong_compiler(tmp_path):
    report = fg.check(*build(), backend=fg.Backend(innocents(), compiler=miscompile))
    assert_blamed(report, "compiler", tmp_path)
    assert "aten.tanh" in report.blame.repro and report.blame.repro.count("= aten.") <= 2


def test_a_compiler_that_raises(tmp_path):
    report = fg.check(*build(), backend=fg.Backend(innocents(), compiler=crash))
    assert_blamed(report, "compiler", tmp_path, "raised RuntimeError: cannot lower tanh")


def test_a_wrong_delegate(tmp_path):
    runtime = Runtime()
    report = fg.check(*build(), backend=fg.Backend(innocents()[:1], compiler="eager", offload=fg.Offload(runtime)))
    assert_blamed(report, "delegate", tmp_path)
    assert report.blame.where.module == "layers.0"
    assert {block.delegate for block in report.blocks} == {None, runtime}


def test_a_delegate_whose_code_raises(tmp_path):
    class Lost(Runtime):
        def compile(self, module, inputs):
            return lambda *args: raises(None, None, None)

    backend = fg.Backend((), compiler="eager", offload=fg.Offload(Lost(), min_block_size=1))
    report = fg.check(lambda x: (x - torch.tensor([1.0, 2.0])).tanh(), (torch.randn(2),), backend=backend)
    assert_blamed(report, "delegate", tmp_path, "raised RuntimeError: no such block size")


def test_an_op_of_the_model_with_a_hidden_write(tmp_path):
    @fg.op("broken::doubled")
    def doubled(x: Tensor) -> Tensor:
        return x * 2

    doubled.kernel("cpu")(lambda x: x.mul_(2).clone())

    def program(x):
        y = x + 1
        doubled(y)
        return y

    assert_blamed(check(program, (torch.randn(4),)), "lowering", tmp_path, "does not declare")


def test_a_program_that_is_captured_wrongly(tmp_path):
    report = check(lambda x: x + torch.compiler.is_compiling(), (torch.randn(4),), *innocents())
    assert_blamed(report, "lowering", tmp_path)


def test_a_wrong_rule_inside_inductor(tmp_path):
    rule = fg.Rule(lambda x: x.tanh() * x, lambda x: x.sin() * x, name="late")
    report = fg.check(lambda x: x.tanh() * x, (torch.randn(4, 4),), backend=fg.Backend((), post_grad_passes=[rule]))
    assert_blamed(report, "late", tmp_path)
    assert report.matches == {"late": 1}
    assert fg.graph.find(report.graphs[0].before["late"], "aten::tanh")
    assert fg.graph.find(report.graphs[0].after["late"], "aten::sin")


def test_the_script_runs_in_a_new_process_and_passes_once_the_kernel_is_mended(tmp_path):
    script = between_innocents(norm_rule(only_in_bfloat16), BF16).blame.repro
    (tmp_path / "repro.py").write_text(script, encoding="utf-8")
    ended = forked("repro.py", cwd=tmp_path)
    assert ended.returncode == 1 and "AssertionError" in ended.stderr
    (tmp_path / "mended.py").write_text(script.replace("else 0.1", "else eps"), encoding="utf-8")
    runpy.run_path(str(tmp_path / "mended.py"))


def test_a_hostile_name_stays_a_comment(tmp_path):
    name = f'x"""\nopen({str(tmp_path / "made")!r}, "w")\r# coding: none'
    rule = fg.Rule(fg.patterns.rms_norm, RULES["off by 1%"][0], name=name)
    assert_blamed(check(*build(layers=1), rule), name, tmp_path)
    assert not (tmp_path / "made").exists()
