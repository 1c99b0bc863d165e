"""Assertions on nested values."""

from __future__ import annotations

from typing import Any

from fxgraft.testing.values.nested import Container, flatten, structure_difference
from fxgraft.testing.values.tolerance import Tolerance


def assert_same_structure(actual: Any, expected: Any, leaf_types: bool = True) -> None:
    """Raise an `AssertionError`, with the path to the first difference, unless the containers agree.

    That is their types, lengths and keys, and with `leaf_types` the types of what they hold. A value that cannot be
    compared, such as a set, raises a `TypeError`.
    """
    __tracebackhide__ = True
    if difference := structure_difference(flatten(actual, "value"), flatten(expected, "value"), leaf_types):
        raise AssertionError(difference)


def assert_same(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> None:
    """`assert_same_structure`, and then dtypes, shapes, devices and values. The default tolerance goes by dtype."""
    __tracebackhide__ = True
    assert_same_structure(actual, expected)
    tolerance, got = Tolerance(rtol, atol), flatten(actual, "value")
    for path, want in flatten(expected, "value").items():
        if not isinstance(want, Container) and (measure := tolerance.judge(path, got[path], want)).fault:
            raise AssertionError(str(measure))
