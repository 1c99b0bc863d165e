"""The ATen calls that `offload_sweep.py` tries, and the edge values that it puts into them."""

import contextlib
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.fx.node import map_aggregate
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fxgraft._torch import operators
from fxgraft.delegates.onnx.builder import ONNX_DTYPES

aten, prims = torch.ops.aten, torch.ops.prims
NAN, INF = math.nan, math.inf
DTYPES = list(ONNX_DTYPES)
INDEX_NAMES = {"index", "indices", "target", "offsets"}
NUMBER_NAMES = {"self", "other", "exponent", "min", "max", "value", "fill_value", "s"}
NUMBERS = [0, 1, -1, 2, 3, 7, 300, 2**40 + 1, True, 0.5, -0.5, -2.0, 0.1, -0.0, 1e-9, 1e-42, 7e4, 1e300, INF, -INF, NAN]
MOST_ELEMENTS = 20_000


class Call(NamedTuple):
    op: object
    args: tuple
    kwargs: dict

    def __call__(self):
        return self.op(*self.args, **self.kwargs)

    def tensors(self):
        found = []
        map_aggregate((self.args, self.kwargs), lambda leaf: isinstance(leaf, torch.Tensor) and found.append(leaf))
        return found

    def with_tensors(self, tensors):
        remaining = iter(tensors)
        arguments = map_aggregate((self.args, self.kwargs), lambda x: next(remaining) if torch.is_tensor(x) else x)
        return Call(self.op, *arguments)

    def names(self):
        return [argument.name for argument in operators.schema_of(self.op).arguments]

    def is_index(self):
        """For each tensor, whether it holds positions."""
        named = [*zip(self.names(), self.args, strict=False), *self.kwargs.items()]
        leaves = [(name, leaf) for name, value in named for leaf in tree_leaves(value)]
        return [name in INDEX_NAMES and not x.is_floating_point() for name, x in leaves if isinstance(x, torch.Tensor)]

    def is_pointwise(self):
        return torch.Tag.pointwise in self.op.tags

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}"

        return f"{self.op}{tree_map_only(torch.Tensor, brief, (*self.args, self.kwargs))}".replace("'", "")


class Recorder(TorchDispatchMode):
    """Notes each call that reaches the dispatcher, a write as its functional twin."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = Call(op, args, kwargs or {})
        if operators.schema_of(op).is_mutable:
            packet = operators.find_packet(operators.packet_name(op).removesuffix("_"))
            call = call._replace(op=getattr(packet, operators.overload_name(op), op))
        tensors = call.tensors()
        if not operators.schema_of(call.op).is_mutable and all(map(_is_small_and_dense, tensors)):
            self.calls.append(call.with_tensors(x.detach().clone() for x in tensors))
        return op(*args, **kwargs or {})


def _is_small_and_dense(x):
    return x.layout == torch.strided and x.dtype in DTYPES and x.numel() <= MOST_ELEMENTS and x.device.type == "cpu"


def op_db_calls(dtype, samples):
    """The calls that the forward and backward passes of `op_db`'s samples make."""
    for info in op_db:
        if dtype not in info.supported_dtypes("cpu"):
            continue
        differentiable = dtype.is_floating_point and info.supports_autograd
        for sample in itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=differentiable), samples):
            with Recorder() as recorder, contextlib.suppress(Exception):  # Not every sample has a backward.
                results = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
                tracked = [result for result in results if getattr(result, "requires_grad", False)]
                torch.autograd.backward(tracked, [torch.rand_like(result) for result in tracked])
            yield from (call for call in recorder.calls if call.op.namespace == "aten")


def lowered_calls(dtype):
    """Calls that `op_db` lacks, such as a lowered graph's, and sizes that reach the runtime's vectorised kernels."""

    def make(*shape):
        return (torch.randn(shape) * (1 if dtype.is_floating_point else 9)).to(dtype)

    def call(op, *args, **kwargs):
        return Call(op, args, kwargs)

    x, rows, image, index = make(3, 4), make(5, 384), make(2, 16, 9, 9), torch.tensor([2, 0, 1])
    for other in DTYPES:
        yield call(aten._to_copy.default, make(8, 8), dtype=other)
        yield call(prims.convert_element_type.default, make(8, 8), other)
        yield call(aten.copy.default, make(2, 8, 8).to(other), make(8, 8))
    for op in (aten.lift_fresh_copy.default, aten.lift_fresh.default, aten.detach.default, prims.view_of.default):
        yield call(op, x)
    yield call(aten._unsafe_view.default, x, [2, 6])
    yield call(aten.fill.Scalar, x, 3)
    yield call(aten.fill.Tensor, x, make())
    yield call(aten.index_put.default, image, [make(2, 16) > 0], make())
    yield call(aten.remainder.Scalar_Tensor, 3, x)
    arithmetic = aten.fmod, aten.remainder, aten.floor_divide, aten.add, aten.sub, aten.mul, aten.div, aten.rsub
    yield from (call(op.Scalar, x, 3) for op in (*arithmetic, aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor))
    yield from (call(op.Scalar, x, 1) for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge))
    yield call(aten.clamp.default, x, -1, 5)
    yield call(aten.alias.default, x)
    yield call(aten.embedding.default, x, index[None])
    yield call(aten.scatter.value, x, 1, index[:, None], 1)
    yield from (call(op, x, 3) for op in (aten.floor_divide.default, aten.clamp_max.default, aten.clamp_min.default))
    for op, mode in itertools.product((aten.div.Tensor_mode, aten.div.Scalar_mode), ("floor", "trunc", None)):
        yield call(op, x, 3, rounding_mode=mode)
    yield call(aten.unsafe_split_with_sizes.default, x, [1, 3], 1)
    yield call(aten._unsafe_index.Tensor, image, [None, None, index[:, None], index])
    for accumulate in (False, True):
        yield call(aten._unsafe_index_put.default, x, [index // (1 + accumulate)], make(3, 4), accumulate)
    for indices in ([None, index, None, index], [None, index[:, None], index], [index % 2, None, index]):
        yield call(aten.index.Tensor, image, indices)
        yield call(aten.index_put.default, image, indices, make(*aten.index(image, indices).shape[1:]))
    yield call(prims.broadcast_in_dim.default, x, [3, 2, 4], [0, 2])
    yield call(prims.transpose.default, x, [1, 0])
    yield call(prims.squeeze.default, x[None], [0])
    yield call(prims.sum.default, x, [1])
    yield call(prims.iota.default, 5, start=2, step=3, dtype=dtype, device=x.device, requires_grad=False)
    for op in (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default):
        yield from (call(op, rows, [dim]) for dim in (0, 1))
    yield from (call(op, rows, 1) for op in (aten.argmax.default, aten.cumsum.default, aten._safe_softmax.default))
    yield from (call(op, rows, 1, False) for op in (aten._softmax.default, aten._log_softmax.default))
    yield call(aten.mm.default, rows, make(384, 40))
    yield call(aten.addmm.default, make(40), rows, make(384, 40))
    yield call(aten.convolution.default, image, make(16, 16, 3, 3), make(16), [1], [1], [1], False, [0], 1)
    yield call(aten.max_pool2d_with_indices.default, image, [3, 3], [2, 2], [1, 1])
    yield call(aten._adaptive_avg_pool2d.default, image, [3, 9])
    yield call(aten.native_layer_norm.default, rows, [384], make(384), make(384), 1e-12)
    for weight, eps in ((make(384), 1e-6), (None, None)):
        yield call(aten.rms_norm.default, rows, [384], weight, eps)
    yield call(aten.rms_norm.default, image, [9, 9], make(9, 9), 1e-5)
    for affine in ((make(16), make(16)), (None, None)):
        yield call(
            aten._native_batch_norm_legit_no_training.default, image, *affine, make(16), make(16) ** 2, 0.1, 1e-5
        )
    attention, query, allowed = aten.scaled_dot_product_attention.default, make(2, 4, 20, 8), torch.rand(20, 20) > 0.3
    allowed[3] = False
    for mask in (None, allowed, make(2, 1, 20, 20)):
        yield call(attention, query, make(2, 4, 20, 8), make(2, 4, 20, 8), mask)
    yield call(attention, query, make(2, 2, 24, 8), make(2, 2, 24, 8), None, 0.0, True, scale=0.3, enable_gqa=True)
    yield call(attention, make(2, 5, 8), make(2, 6, 8), make(2, 6, 4), allowed[:5, :6])


def varied(calls, most):
    """Up to `most` calls of each op: one of each form first, where a form leaves out sizes and tensors' values."""

    def outline(leaf):
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, min(leaf.dim(), 2), leaf.numel() == 0
        return (leaf > 0) - (leaf < 0) + (leaf > 1) if type(leaf) is int else leaf

    forms = defaultdict(lambda: defaultdict(dict))
    for call in calls:
        forms[call.op][repr(tree_map(outline, (call.args, call.kwargs)))].setdefault(str(call), call)
    for groups in forms.values():
        rounds = itertools.zip_longest(*(group.values() for group in groups.values()))
        yield from itertools.islice((call for calls in rounds for call in calls if call is not None), most)


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        large = [2**24 + 1, 2**31, 2**32 + 5, 2**53 + 1, 2**55 + 3, -(2**53) - 1, -(2**32), high // 2 + 1]
        numbers = [low, low + 1, high - 1, high, *range(-3, 4), 7, 100, *large]
        return torch.tensor([number for number in numbers if low <= number <= high], dtype=dtype)
    info = torch.finfo(dtype)
    small = [0, info.tiny * info.eps, info.tiny / 4, info.tiny, 1e-20, 1e-9, 1e-4, 0.1, 0.5, 1 - info.eps / 2]
    sizes = [*small, 1, 1 + info.eps, 1.5, 2, 2.5, 3, 6, 20, 88.5, 100, 2049, 7e4, 2**31, 1e20, info.max, INF]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), NAN], dtype=torch.float64).to(dtype)


def grids(call):
    """A pointwise call on all pairs of edge values, on a dense range, in mixed dtypes, and with edge numbers."""
    tensors = call.tensors()
    if not tensors:
        return

    def crossed(dtypes):
        columns = [edge_values(dtype) for dtype in dtypes]
        pairs = columns[:1]
        if len(columns) > 1:
            pairs = [columns[0].repeat_interleave(len(columns[1])), columns[1].repeat(len(columns[0]))]
        return call.with_tensors(pairs + [column[torch.randint(len(column), pairs[0].shape)] for column in columns[2:]])

    dtypes = [x.dtype for x in tensors]
    yield (grid := crossed(dtypes))
    if dtypes[0].is_floating_point:
        dense = torch.cat(
            [torch.linspace(-110, 110, 1761), torch.logspace(-44, 38, 329), -torch.logspace(-44, 38, 329)]
        )
        yield call.with_tensors(dense[torch.randperm(len(dense))].to(dtype) for dtype in dtypes)
    if len(tensors) == 2:
        for other in (torch.int64, torch.float32):
            yield crossed([dtypes[0], other])
            yield call.with_tensors([edge_values(dtypes[0]), torch.tensor(2049.1).to(other)])
    for position, (name, argument) in enumerate(zip(call.names(), grid.args, strict=False)):
        takes_number = position == len(tensors) - 1 == 1 if torch.is_tensor(argument) else argument is not None
        if name in NUMBER_NAMES and takes_number:
            for number in NUMBERS:
                yield grid._replace(args=(*grid.args[:position], number, *grid.args[position + 1 :]))


def _specials(dtype):
    """Groups of values that are put into a tensor together. No huge one is so large that a short sum overflows."""
    if not dtype.is_floating_point:
        return [edge_values(dtype).tolist()] * 2
    info = torch.finfo(dtype)
    huge, denormal = info.max**0.8, info.tiny / 4
    return [[NAN], [INF], [-INF], [INF, -INF, NAN], [-0.0], [0.0, -0.0], [denormal, -denormal], [huge, -huge], [1e-20]]


def fillings(call):
    """The call with edge values in one tensor at a time: in a few places, and in all."""
    tensors, is_index = call.tensors(), call.is_index()
    for position, x in enumerate(tensors[:5]):
        if is_index[position]:
            is_checked = x.dtype != torch.bool and not any(word in str(call.op) for word in ("unsafe", "backward"))
            changed = [x.flatten().index_fill(0, torch.tensor(0), bad).view(x.shape) for bad in (-1, 99) * is_checked]
        else:
            changed = [x + 1000, x * 30] if x.is_floating_point() else []
            for values, share in itertools.product(_specials(x.dtype), (0.1, 1)):
                special = torch.tensor(values, dtype=x.dtype)[torch.randint(len(values), x.shape)]
                changed.append(torch.where(torch.rand(x.shape) < max(share, 1.5 / x.numel()), special, x))
        yield from (call.with_tensors([*tensors[:position], y, *tensors[position + 1 :]]) for y in changed)
