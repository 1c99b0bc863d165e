import itertools

import pytest
import torch

_numbers = itertools.count()


@pytest.fixture
def name():
    """An op name that no other test uses."""
    torch.compiler.reset()
    return f"test_ops::op{next(_numbers)}"
