"""Other arguments like a rule's example: what a model might give the rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_ELEMENTS = 1 << 21
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Variation:
    args: tuple[Any, ...]
    label: str = ""
    """What its dtypes and shapes do not show."""
    is_edge: bool = False
    is_example: bool = False


def variations(example: Sequence[Any], optional: Collection[int] = ()) -> Iterator[Variation]:
    """Yield arguments with other floats and numbers, from torch's RNG, and without each `optional` one."""
    floats = [at for at, arg in enumerate(example) if isinstance(arg, Tensor) and arg.is_floating_point()]
    shapes = {at: tuple(arg.shape) for at, arg in enumerate(example) if isinstance(arg, Tensor)}
    main = example[floats[0]].dtype if floats else torch.float32
    yield Variation(tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in example), " as in the example")
    for dtype in dict.fromkeys([main, *_DTYPES] if floats else [main]):

        def make(sizes: dict[int, Shape], dtype: torch.dtype = dtype) -> tuple[Any, ...]:
            return tuple(
                _like(arg, sizes[at], dtype if arg.dtype == main else arg.dtype) if at in sizes else arg
                for at, arg in enumerate(example)
            )

        args = make(shapes)
        yield Variation(args, is_example=dtype == main)
        yield from (Variation(_with(args, at, None)) for at in optional)
        yield from _other_numbers(args)
        yield from _other_strides(args, list(shapes))
        yield from _edge_values(args, floats)
        if dtype in (main, torch.bfloat16):
            yield from (Variation(make(sizes)) for sizes in _other_shapes(shapes))


def _like(example: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    if example.is_floating_point():
        return torch.randn(shape).to(example.device, dtype)
    # Integers may be indices, so they stay among the example's own.
    flat = example.flatten() if example.numel() else example.new_zeros(1)
    return flat[torch.randint(flat.numel(), shape)]


def _other_shapes(shapes: dict[int, Shape]) -> Iterator[dict[int, Shape]]:
    """Yield shapes in which equal sizes stay equal, or the last stands apart. Misfits are left out later."""
    if not shapes:
        return
    top, first = max(map(len, shapes.values())), next(iter(shapes))
    found = []
    for change in (lambda shape: (2, *shape), lambda shape: (2, 3, *shape), lambda shape: shape[1:]):
        found.append({at: change(shape) if len(shape) == top else shape for at, shape in shapes.items()})
        found.append(shapes | {first: change(shapes[first])})
    resizes: list[Callable[[int], int]] = [lambda size: size + 2, lambda size: size * 2 + 1, lambda size: size * 16]
    found += [_resized(shapes, resize, resize) for resize in resizes]
    for size in (1, 70, 1100):
        found.append(_resized(shapes, lambda _, size=size: size, lambda last: last))  # type: ignore[misc]
    for size in (1, 1100, 4200):
        found.append(_resized(shapes, lambda rows: rows, lambda _, size=size: size))  # type: ignore[misc]
    distinct = {tuple(other.values()): other for other in found if other != shapes}
    yield from (other for other in distinct.values() if max(map(math.prod, other.values())) <= _MOST_ELEMENTS)


def _resized(shapes: dict[int, Shape], rows: Callable[[int], int], last: Callable[[int], int]) -> dict[int, Shape]:
    def resize(shape: Shape) -> Shape:
        return tuple(size if size == 1 else (rows, last)[dim == len(shape) - 1](size) for dim, size in enumerate(shape))

    return {at: resize(shape) for at, shape in shapes.items()}


def _other_numbers(args: tuple[Any, ...]) -> Iterator[Variation]:
    for at, value in enumerate(args):
        if isinstance(value, float):
            yield from (Variation(_with(args, at, other)) for other in (value / 2, 0.125))


def _other_strides(args: tuple[Any, ...], tensors: Sequence[int]) -> Iterator[Variation]:
    def stepped(tensor: Tensor) -> Tensor:
        return torch.stack([tensor.flip(-1), tensor], -1)[..., 1]

    def padded(tensor: Tensor) -> Tensor:
        return torch.cat([tensor.flip(-1), tensor], -1)[..., tensor.shape[-1] :]

    def transposed(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    for layout in (transposed, stepped, padded):
        changed = tuple(layout(arg) if at in tensors and arg.dim() else arg for at, arg in enumerate(args))
        yield Variation(changed, f" with {layout.__name__} strides")


def _edge_values(args: tuple[Any, ...], floats: Sequence[int]) -> Iterator[Variation]:
    for at in floats:
        tensor = args[at]
        edges = {"zeros": tensor * 0, "small values": tensor * 1e-3, "large values": tensor * 50}
        edges |= {"positive values": tensor.abs(), "negative values": -tensor.abs()}
        for name, special in (("a NaN", math.nan), ("an inf", math.inf), ("a -inf", -math.inf)):
            edges[name] = tensor.clone()
            edges[name].view(-1)[:1] = special
        edges["a row of -inf"] = tensor.clone()
        edges["a row of -inf"].view(-1)[: tensor.shape[-1] if tensor.dim() else 1] = -math.inf
        for name, values in edges.items():
            yield Variation(_with(args, at, values), f" with {name} in argument {at}", is_edge=True)


def _with(args: tuple[Any, ...], at: int, value: Any) -> tuple[Any, ...]:
    return *args[:at], value, *args[at + 1 :]
