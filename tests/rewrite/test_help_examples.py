"""The examples that `help()` shows for graph queries, rules, lowering and offload run as they are written."""

import doctest
from operator import attrgetter

import pytest
import torch

import fxgraft as fg

QUERIES = [f"graph.{name}" for name in fg.graph.__all__]
PATTERNS = [f"patterns.{name}" for name in fg.patterns.__all__]
OTHERS = [
    "Pattern.of_module",
    "RequiredRuleError",
    "Block",
    "Lowering",
    "Offload",
    "Pattern",
    "Rule",
    "default_rules",
    "delegates.OnnxRuntime",
    "split_graph",
]


@pytest.mark.parametrize("name", [*QUERIES, *OTHERS, *PATTERNS])
def test_the_example_runs(name):
    if name.startswith("delegates."):
        pytest.importorskip("onnxruntime")
    text = attrgetter(name)(fg).__doc__
    example = doctest.DocTestParser().get_doctest(text, {"torch": torch, "fg": fg}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example, clear_globs=False)  # Dynamo removes its own later.
    assert attempted and not failed
