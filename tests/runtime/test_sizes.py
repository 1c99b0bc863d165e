import pytest
import torch
from tiny import Transformer, ids
from watching import agrees

import fxgraft as fg


def shapes_run(function, sizes, *calls):
    """For each call, the input shapes that the code which served it was compiled for. A dynamic size is None."""
    served = []

    def compiler(module, inputs):
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        shapes = [tuple(size if isinstance(size, int) else None for size in each.shape) for each in tensors]
        return lambda *args: served.append(sorted(shapes, key=len)) or module(*args)

    fast = torch.compile(function, backend=fg.Backend((), compiler=compiler, sizes=sizes), dynamic=True)
    for args in calls:
        torch.testing.assert_close(fast(*args), function(*args))
    return served


def test_the_code_for_a_size_is_chosen_at_run_time():
    calls = [(torch.randn(size),) for size in (5, 4, 8, 9)]
    assert shapes_run(lambda x: x.sin() * len(x), [4, 8], *calls) == [[(None,)], [(4,)], [(8,)], [(None,)]]


def test_a_second_dynamic_size_is_not_taken_for_the_first():
    calls = [(torch.randn(a), torch.randn(b, 1)) for a, b in [(3, 5), (3, 4), (4, 6), (4, 4)]]
    general, special = [(None,), (None, 1)], [(4,), (None, 1)]
    assert shapes_run(lambda x, y: x.cos() + y, [4], *calls) == [general, general, special, special]


def test_a_size_that_the_graph_was_not_captured_for_gets_no_code():
    calls = [(torch.randn(size),) for size in (9, 8, 4)]
    served = shapes_run(lambda x: x.sin() if len(x) > 5 else x.cos(), [4, 8], *calls)
    assert served == [[(None,)], [(8,)], [(4,)]]


@torch.no_grad()
def test_a_model_with_shared_layers():
    model = Transformer(fused=True)
    calls = [ids(7), ids(5), (torch.randint(0, 50, (4, 5)),)]
    assert agrees(model, *calls, passes=None, dynamic=True, sizes=[4]).graphs == 1


@pytest.mark.parametrize("sizes", [4, [0], [2.5], [True]])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="sizes must be a list of positive integers"):
        fg.Backend(sizes=sizes)


def test_inductor_with_arithmetic_on_the_size():
    def program(x):
        return x[: len(x) // 2].sigmoid(), x.reshape(len(x) * 2, -1).cos(), len(x) + 1

    agrees(program, *[(torch.randn(rows, 8),) for rows in (6, 4)], dynamic=True, compiler="inductor", sizes=[4])
