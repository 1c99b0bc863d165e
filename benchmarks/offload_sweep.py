"""Which ops give PyTorch's result on ONNX Runtime, and in which dtypes?

python benchmarks/offload_sweep.py [--write] [--only REGEX] [--seed N]

It runs each ATen call that torch's `op_db` makes, forward and backward, with edge values, on both. It fails if a pair
of op and dtype that `verified.py` lists differs. With `--write` it tries every pair that has a converter or a
decomposition, and lists those that never differ. `op_db` needs the package `expecttest`.
"""

import argparse
import contextlib
import logging
import operator
import re
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import offload_samples as samples
import onnxruntime
import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from fxgraft._torch import fakes
from fxgraft.delegates.onnx import convert, session, verified
from fxgraft.delegates.onnx.builder import initializer
from fxgraft.delegates.onnx.converters import CONVERTERS
from fxgraft.delegates.onnx.support import Support, conversion_of
from fxgraft.graph import edit

PROVIDERS = ("CPUExecutionProvider",)
DTYPE_NAMES = [str(dtype).removeprefix("torch.") for dtype in samples.DTYPES]
HALVES = {"float16", "bfloat16"}
FLOATS = HALVES | {"float32", "float64"}
CALLS_AN_OP = {torch.float32: 80, torch.int64: 24}
CALLS_AN_OP_OTHERWISE, DYNAMIC_CALLS, REFUSALS = 12, 3, 2
ROUNDINGS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 16, torch.float64: 16}
"""By how many units in the last place a result may be off."""
EITHER_ZERO = re.compile(
    r"aten\.(a?max|a?min|maximum|minimum|max_pool\w+|\w*mm|\w*mv|v?dot|convolution|\w*scaled_dot_product\w*|_log_softmax)\."
    r"|aten\.clamp\w*\.Tensor"
)
"""Which of 0.0 and -0.0 these give depends on the order in which a kernel takes its operands, in torch too."""
NORMS = re.compile(r"aten\.native_(layer|group)_norm\.")
"""Torch's result depends on where in a row a value stands: the saved mean of a row with an infinity is that or NaN, and
a finite row whose variance overflows becomes 0 or NaN."""
CANCELS = re.compile(r"aten\.(gelu|gelu_backward|silu_backward|tanh_backward|lerp|addcmul|addcdiv)\.")
"""Pointwise ops that torch itself computes as a difference of rounded terms."""


def graph_of(call, dynamic):
    """The call alone in a graph, and its node. Of several results, those that have no ONNX form are left out."""
    graph, mode = fx.Graph(), fakes.new_mode()
    placeholders = [graph.placeholder(f"x{position}") for position in range(len(call.tensors()))]
    for node, x in zip(placeholders, call.tensors(), strict=True):
        node.meta["val"] = mode.from_tensor(x.clone(), static_shapes=not dynamic)
    node = graph.call_function(*call.with_tensors(placeholders))
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    with fakes.running_fake(mode):
        value = node.meta["val"] = call.op(*args, **kwargs)
    results = {0: node}
    if isinstance(value, (tuple, list)):
        used = [0] if re.search("max_pool.d_with_indices\\.|no_training", str(call.op)) else range(len(value))
        results = {i: edit.call(node, operator.getitem, node, i) for i in used if value[i] is not None}
    graph.output(tuple(results.values()))
    return fx.GraphModule(torch.nn.Module(), graph), node, list(results)


def outcome(function):
    try:
        return tree_leaves(function())
    except Exception:
        return None


def spread(call, position, want):
    """How far torch's own result moves when each input is off by a rounding. No order of summation does better."""
    largest = torch.zeros_like(want, dtype=torch.float64)
    for _ in range(12):
        nudged = [
            (x.double() * (1 + torch.finfo(x.dtype).eps * torch.randn(x.shape).double())).to(x.dtype)
            if x.is_floating_point()
            else x
            for x in call.tensors()
        ]
        if results := outcome(call.with_tensors(nudged)):
            largest = torch.fmax(largest, (results[position].double() - want.double()).abs().nan_to_num(0, 0, 0))
    return largest


def mismatches(call, position, got, want):
    if not want.is_floating_point():
        return got != want
    info, name = torch.finfo(want.dtype), str(call.op)
    a, b = got.double(), want.double()
    allowed = ROUNDINGS[want.dtype] * info.eps * b.abs().clamp_min(info.tiny)
    if CANCELS.match(name):
        terms = sum(x.double().abs() for x in call.tensors())
        allowed = allowed + 4 * torch.finfo(torch.promote_types(want.dtype, torch.float32)).eps * terms.nan_to_num(0, 0)
    if name.startswith("aten._log_softmax."):  # It takes the logarithm of a sum that is rounded next to 1.
        allowed = allowed + 4 * info.eps
    same = (a == b) | (a.isnan() & b.isnan())
    if is_saved_mean := position == 1 and NORMS.match(name):
        same |= ~a.isfinite() & ~b.isfinite()
    error = torch.where(same, 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))
    if not call.is_pointwise() and (error > allowed).any():
        allowed = allowed + ROUNDINGS[want.dtype] * spread(call, position, want)
    wrong = ~same & (error.isinf() | (error > allowed))
    if not EITHER_ZERO.match(name) and not is_saved_mean:
        wrong |= (a == 0) & (b == 0) & (a.signbit() != b.signbit())
    return wrong


def other_kernel(call):
    """Torch's result without oneDNN, fused attention and vector instructions. At edge values it may be another."""
    if "flash_attention_for_cpu." in str(call.op) and call.kwargs.get("attn_mask") is None:
        query, key = call.args[:2]  # With no mask and few keys, this kernel turns a row of NaN into zeros.
        call = call._replace(kwargs=call.kwargs | {"attn_mask": query.new_zeros(query.size(-2), key.size(-2))})
    elif call.is_pointwise():
        call = call.with_tensors(torch.stack([x, x], -1)[..., 0] for x in call.tensors())
    with torch.backends.mkldnn.flags(enabled=False), sdpa_kernel([SDPBackend.MATH]):
        return outcome(call)


def difference(call, run, positions):
    """A sentence on how the runtime's result differs from torch's, or None."""
    wanted, results = outcome(call), outcome(lambda: run(*call.tensors()))
    if wanted is None or results is None:
        return None if wanted is results else f"only {'torch' if wanted is None else 'the runtime'} raises"
    for position, got in zip(positions, results, strict=True):
        want = wanted[position]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"it gives {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        if "empty" in str(call.op) or initializer("", got) == initializer("", want):
            continue
        if (wrong := mismatches(call, position, got, want)).any() and (others := other_kernel(call)):
            wrong &= mismatches(call, position, got, others[position])
        if wrong.any():
            inputs = [x[wrong][0].item() for x in call.tensors() if x.shape == wrong.shape]
            return f"result {position} is {got[wrong][0].item()}, not {want[wrong][0].item()}, at {inputs}"
    return None


class Sweep:
    def __init__(self, support):
        self.support, self.counts = support, Counter()
        self.tried, self.differences, self.refusals = set(), {}, Counter()

    def is_settled(self, conversion, node):
        """Whether the pair will not be listed: it differs, or tracing its decomposition has only led to refusals."""
        is_hopeless = self.refusals[conversion] >= REFUSALS and conversion not in self.tried
        return conversion in self.differences or (is_hopeless and convert.converter_of(node) is None)

    def check(self, call, dynamic=False, fill=True):
        try:
            module, node, positions = graph_of(call, dynamic)
            conversion = conversion_of(node)
        except Exception:  # Its result depends on data, or has a dtype that torch cannot promote.
            return
        if not positions or self.is_settled(conversion, node):
            return
        if self.support.why_not(node) is not None:
            self.counts["calls left in PyTorch"] += 1
            self.refusals[conversion] += all(x.numel() and x.dim() for x in call.tensors())
            return
        # Only now is the call run: some that stay in PyTorch, such as the lowest integer // -1, end the process.
        if outcome(call) is None:
            return
        self.tried.add(conversion)
        self.counts["calls offloaded"] += 1
        run = session.Session(convert.converted(module, self.support, None), PROVIDERS, 1, {})
        for filled in (call, *(samples.fillings(call) if fill else ())):
            if NORMS.match(str(call.op)) and filled.args[0].nan_to_num(0, 0, 0).abs().max() > 1e18:
                continue
            self.counts["runs"] += 1
            if how := difference(filled, run, positions):
                self.differences[conversion] = f"{call}: {how}"
                return

    def agreeing(self):
        """A decomposition is the same code for all dtypes, so a fault that shows in one was only missed in its kin."""
        doubted = set()
        for op, dtype in self.differences:
            kin = HALVES if dtype in HALVES else FLOATS if dtype in FLOATS else set(DTYPE_NAMES) - FLOATS
            doubted |= {(op, name) for name in ([dtype] if op in CONVERTERS else kin)}
        return self.tried - doubted

    def check_all(self, calls, dtype):
        seen, crossed = Counter(), set()
        for call in calls:
            seen[call.op] += 1
            self.check(call)
            if dtype == torch.float32 and seen[call.op] <= DYNAMIC_CALLS:
                self.check(call, dynamic=True, fill=False)
            if call.is_pointwise() and (form := (call.op, len(call.tensors()), repr(call.kwargs))) not in crossed:
                crossed.add(form)
                for grid in samples.grids(call):
                    self.check(grid, fill=False)


def calls_in(dtype):
    most = CALLS_AN_OP.get(dtype, CALLS_AN_OP_OTHERWISE)
    with contextlib.redirect_stderr(None):
        return [*samples.varied(samples.op_db_calls(dtype, 3 * most), most), *samples.lowered_calls(dtype)]


def write_table(conversions):
    groups = defaultdict(list)
    for op in sorted({op for op, _ in conversions}):
        groups[" ".join(name for name in DTYPE_NAMES if (op, name) in conversions)].append(op)
    lines = [
        '"""The ops that give PyTorch\'s result on ONNX Runtime, by the dtypes in which they do.\n',
        "`benchmarks/offload_sweep.py --write` wrote this file, "
        f"with torch {torch.__version__} and ONNX Runtime {onnxruntime.__version__}.",
        '"""\n',
        "VERIFIED = {",
    ]
    for dtypes, ops in sorted(groups.items(), key=lambda group: (-len(group[0].split()), group[0])):
        listing = textwrap.fill(" ".join(ops), 120, initial_indent=" " * 8, subsequent_indent=" " * 8)
        lines.append(f'    "{dtypes}": """\n{listing}\n    """,')
    Path(verified.__file__).write_text("\n".join([*lines, "}\n"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="try every conversion, and rewrite verified.py")
    parser.add_argument("--only", default="", metavar="REGEX", help="try only the ops whose names match")
    parser.add_argument("--seed", type=int, default=1, help="decides where the edge values go")
    options = parser.parse_args()
    if options.write and options.only:
        parser.error("--write needs all ops")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    sweep = Sweep(Support(PROVIDERS, lambda conversion: True) if options.write else Support(PROVIDERS))
    for dtype in samples.DTYPES:
        calls = [call for call in calls_in(dtype) if re.search(options.only, str(call.op))]
        torch.manual_seed(options.seed)  # Only now, as `op_db` sets seeds of its own.
        sweep.check_all(calls, dtype)
        print(f"{dtype}: {len(sweep.differences)} differences so far", flush=True)
    for (_, dtype), how in sorted(sweep.differences.items()):
        print(f"{dtype:9} {how}")
    right = sweep.agreeing()
    print(", ".join(f"{count} {what}" for what, count in sweep.counts.items()))
    print(f"{len(right)} pairs of op and dtype agree ({len(dict(right))} ops), {len(sweep.differences)} differ")
    if options.write:
        write_table(right)
    return bool(sweep.differences) and not options.write


if __name__ == "__main__":
    sys.exit(main())
