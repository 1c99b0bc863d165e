"""The examples in `help()` of the backend and of `fg.compile` run."""

import doctest

import pytest
import torch

import fxgraft as fg

NAMES = [fg.Backend, fg.compile, fg.starts, fg.warm_up, fg.Dim, fg.inductor.options, fg.inductor.partition_rules]


@pytest.mark.parametrize("public", NAMES, ids=lambda public: public.__name__)
def test_the_example_runs(public):
    test = doctest.DocTestParser().get_doctest(public.__doc__, {"fg": fg, "torch": torch}, public.__name__, None, 0)
    assert test.examples
    doctest.DebugRunner().run(test, clear_globs=False)  # Dynamo removes its own globals later.
