import collections
from dataclasses import dataclass
from typing import Any

import pytest
import torch

import fxgraft as fg
from fxgraft.testing import assert_same, assert_same_structure

Pair = collections.namedtuple("Pair", "first second")
X = torch.arange(4.0)


@dataclass
class Held:
    value: Any


def nested(leaf):
    return {"a": [None, 1.5, Pair(3, Held((leaf,)))]}


def test_equal_values_pass_and_the_first_difference_has_a_path():
    assert_same(nested(X.clone()), nested(X))
    assert_same_structure(nested(X[:2].int()), nested(X))
    with pytest.raises(AssertionError, match=r"value\['a'\]\[2\]\.second\.value\[0\] is off by 1"):
        assert_same(nested(X + 1), nested(X))


@pytest.mark.parametrize(
    ("actual", "expected", "saying"),
    [
        ([X], (X,), "value is of type list, not tuple"),
        ((X, X), Pair(X, X), "of type tuple, not Pair"),
        ([X, X], [X], "has length 2, not 1"),
        ({"a": X}, {"b": X}, r"lacks \['b'\] and has an extra \['a'\]"),
        ([None], [X], r"value\[0\] is of type NoneType, not Tensor"),
        ([1], [1.0], "of type int, not float"),
        ([X], [[X]], "of type Tensor, not list"),
    ],
)
def test_another_structure(actual, expected, saying):
    with pytest.raises(AssertionError, match=saying):
        assert_same_structure(actual, expected)


def test_leaf_types_may_be_left_out_but_not_containers():
    assert_same_structure([1, None], [X, 2.0], leaf_types=False)
    with pytest.raises(AssertionError, match="of type list, not tuple"):
        assert_same_structure([[1]], [(1,)], leaf_types=False)


@pytest.mark.parametrize(
    ("actual", "expected", "saying"),
    [
        (X.double(), X, r"is float64\[4\], not float32\[4\]"),
        (X[None], X, r"is float32\[1, 4\]"),
        (X / X, torch.ones(4), "has NaN in 1 of 4"),
        (1 / X, torch.tensor([-torch.inf, 1, 1 / 2, 1 / 3]), "has inf"),
        (X.long() + 1, X.long(), "differs in 4 of 4"),
        (X > 1, X > 2, "differs in 1 of 4"),
        (torch.complex(X, X), torch.complex(X, -X), "off by 6"),
        (torch.tensor([-1e30, 2.0]), torch.tensor([-1e30, 1.0]), "off by 1"),
        (2.0, 2.1, "is 2.0, not 2.1"),
        ("a", "b", "is 'a', not 'b'"),
    ],
)
def test_another_value(actual, expected, saying):
    with pytest.raises(AssertionError, match=saying):
        assert_same(actual, expected)


def test_tolerances():
    assert_same([X / X, 1 / X, float("nan")], [X / X, 1 / X, float("nan")])
    assert_same(X * (1 + 1e-6), X)
    assert_same((X * 1.005).bfloat16(), X.bfloat16())
    assert_same(X * 1.01, X, rtol=0.02)
    with pytest.raises(AssertionError):
        assert_same(X * (1 + 1e-6), X, rtol=0, atol=0)


@pytest.mark.parametrize("value", [{1}, object(), iter([])], ids=["set", "object", "iterator"])
@pytest.mark.parametrize("compare", [assert_same, assert_same_structure])
def test_what_cannot_be_compared_raises(compare, value):
    with pytest.raises(TypeError, match=r"value\[0\] is a .*cannot be compared"):
        compare([value], [value])


def test_transformers_outputs_and_caches():
    transformers = pytest.importorskip("transformers")
    if not transformers.is_torch_available():
        pytest.skip("transformers needs a newer torch")

    def output(last):
        cache = transformers.DynamicCache()
        for layer, values in enumerate((X, last)):
            cache.update(X.view(1, 1, 2, 2), values.view(1, 1, 2, 2), layer)
        return transformers.modeling_outputs.CausalLMOutputWithPast(None, X, cache)

    assert_same(output(X), output(X))
    with pytest.raises(AssertionError, match=r"\]\.layers\[1\]\.values is off by 1"):
        assert_same(output(X + 1), output(X))


@pytest.mark.parametrize(("large", "dtype"), [(1e7, torch.float32), (-1e4, torch.float16), (300, torch.bfloat16)])
def test_one_large_number_does_not_hide_an_error_in_the_others(large, dtype):
    expected = torch.tensor([large, 1, 2], dtype=dtype)
    fg.testing.assert_same(expected * (1 + torch.finfo(dtype).eps), expected)
    with pytest.raises(AssertionError, match="off by"):
        fg.testing.assert_same(torch.tensor([large, -1, 2], dtype=dtype), expected)
