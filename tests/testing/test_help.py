"""The examples that `help()` shows work."""

import doctest

import pytest
import torch

import fxgraft as fg

HOMES = dict.fromkeys(("op", "Op", "check", "check_op", "check_rule", "Report", "Verdict"), fg)
HOMES |= dict.fromkeys(("assert_same", "assert_same_structure"), fg.testing)


@pytest.mark.parametrize("name", HOMES)
def test_the_example_runs(name):
    public = getattr(HOMES[name], name)
    test = doctest.DocTestParser().get_doctest(public.__doc__, {"fg": fg, "torch": torch, name: public}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test, clear_globs=False)
    assert attempted and not failed


def test_every_name_of_testing_imports():
    assert all(getattr(fg.testing, name).__name__ == name for name in fg.testing.__all__)
