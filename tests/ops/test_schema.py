# ruff: noqa: UP006, UP007, UP035, UP045, B006
import collections.abc
import copy
import inspect
from typing import Annotated, List, Literal, Optional, Sequence, Tuple, Union

import pytest
import torch
from torch import Tensor

import fxgraft as fg


def schema_for(name, annotation, default=inspect.Parameter.empty, returns=Tensor, **options):
    def body(x, value):
        return x.clone()

    body.__annotations__ = {"x": Tensor, "value": annotation, "return": returns}
    if default is not inspect.Parameter.empty:
        body.__defaults__ = (default,)
    return fg.op(name, **options)(body).overload._schema


SPELLINGS = {
    "SymInt[]": [list[int], List[int], Sequence[int], collections.abc.Sequence[int], tuple[int, ...], "list[int]"],
    "SymInt[]?": [Optional[List[int]], list[int] | None, Tuple[int, int] | None, "Optional[Sequence[int]]"],
    "Tensor?": [Optional[Tensor], Tensor | None, Union[None, Tensor], "torch.Tensor | None", Optional["Tensor"]],
    "Tensor[]": [list[Tensor], list["Tensor"], tuple[Tensor, ...]],
    "Tensor[]?": [Optional[list[Tensor]], list[Tensor] | None],
    "Tensor?[]": [list[Tensor | None], Sequence[Optional[Tensor]]],
    "Scalar": [int | float, Union[int, float, bool], torch.types.Number],
    "float": [float, Annotated[float, "a note"], "float"],
    "float[]": [list[float]],
    "bool[]": [list[bool]],
    "str": [str, Literal["a", "b"]],
    "str[]": [list[str]],
    "ScalarType?": [torch.dtype | None],
    "Device": [torch.device],
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_every_spelling_gives_one_schema(name, kind):
    for annotation in SPELLINGS[kind]:
        assert str(schema_for(name, annotation)) == f"{name}(Tensor x, {kind} value) -> Tensor"


@pytest.mark.parametrize(
    ("annotation", "default"),
    [
        (list[int], [1, -2]),
        (list[int], []),
        (tuple[int, ...], (1, 2)),
        (list[float], [0.5, 1]),
        (list[bool], [True, False]),
        (float, 1e-6),
        (float, -1e30),
        (float, 1),
        (int | float, 2.5),
        (str, 'say "a"'),
        (bool, True),
        (Tensor, None),
        (torch.dtype, torch.bfloat16),
        (torch.dtype | None, torch.float32),
        (torch.device, torch.device("cpu")),
    ],
)
def test_defaults_reach_the_schema_and_a_kernel_that_has_none(name, annotation, default):
    held = schema_for(name, annotation, default).arguments[1]
    assert held.has_default_value()
    op, seen = fg.ops.lookup(name), []
    op.kernel("cpu")(lambda x, value: seen.append(value) or x.clone())
    op(torch.ones(1))
    op(torch.ones(1), default)
    assert seen == [default, default]


def test_the_op_fills_in_defaults_that_a_schema_cannot_spell(name):
    @fg.op(name)
    def capped(x: Tensor, by: float = 2.0, cap: float = float("inf"), *, dims: list[int] | None = [0]) -> Tensor:
        return (x * by).clamp(max=cap).sum(dims)

    def calls(x):
        return [capped(x), capped(x, 3.0), capped(x, cap=1.0), capped(x, 2.0, 3.0, dims=None)]

    for function in (calls, torch.compile(calls, backend="aot_eager", fullgraph=True)):
        assert [each.tolist() for each in function(torch.ones(2, 1))] == [[4], [6], [2], 4]


def test_keyword_only_parameters_and_tuples(name):
    @fg.op(name)
    def tile(x: Tensor, reps: tuple[int, ...] = (2,), *, bias: Tensor, scale: float = 2.0) -> tuple[Tensor, Tensor]:
        assert type(reps) is tuple
        return x.repeat(reps) * scale, x + bias

    x = torch.ones(1)
    assert str(tile.overload._schema).endswith("*, Tensor bias, float scale=2.) -> (Tensor, Tensor)")
    assert [each.tolist() for each in tile(x, [3], bias=x)] == [[2, 2, 2], [2]]
    assert tile(x, bias=x, scale=3.0)[0].tolist() == [3, 3]


@pytest.mark.parametrize("annotation", [dict[str, int], list[list[int]], list, int | str, tuple[int, str], "Missing"])
def test_a_type_that_no_schema_holds_is_refused_by_name(name, annotation):
    with pytest.raises(TypeError, match="parameter 'value'"):
        schema_for(name, annotation)


def test_other_refusals(name):
    with pytest.raises(TypeError, match=r"'value' has the default 1.5"):
        schema_for(name, int, 1.5)
    with pytest.raises(TypeError, match="return value"):
        schema_for(name, int, returns=dict)
    with pytest.raises(TypeError, match="only tensors"):
        schema_for(name, int, mutates=["value"])
    with pytest.raises(ValueError, match="'out'"):
        schema_for(name, int, mutates="out")
    with pytest.raises(TypeError, match="'x' has no type annotation"):
        fg.op(name)(lambda x: x)
    with pytest.raises(TypeError, match="'xs' is variadic"):
        fg.op(name)(lambda *xs: xs)
    assert fg.ops.lookup(name) is None


def test_the_function_is_left_unchanged(name):
    def body(x: "Tensor", dims: list[int] = [0]) -> "Tensor":
        return x.sum(dims)

    before = copy.deepcopy((body.__annotations__, body.__defaults__, vars(body)))
    op = fg.op(name)(body)
    assert (body.__annotations__, body.__defaults__, vars(body)) == before
    assert inspect.signature(op) == inspect.signature(body)
    assert op.__name__ == "body"
