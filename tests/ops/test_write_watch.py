import pytest
import torch
from torch import nn

from fxgraft._torch import storages
from fxgraft.ops.write_watch import WriteWatch


def large():
    return nn.Parameter(torch.randn(128, 128), requires_grad=False)


WRITES = {
    "in place": lambda w: w.add_(1),
    "through data": lambda w: w.data[3].zero_(),
    "new data": lambda w: setattr(w, "data", torch.ones(128, 128)),
    "another view of the same data": lambda w: setattr(w, "data", w.data.t()),
    "numpy": lambda w: w.numpy().fill(1),
    "dlpack": lambda w: torch.from_dlpack(w).add_(1),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "swap": lambda w: torch.utils.swap_tensors(w, type(w)(torch.ones(128, 128))),
}


@pytest.mark.parametrize("make", [large, lambda: torch.randn(128, 128)], ids=["parameter", "buffer"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_seen_and_a_read_is_not(name, make):
    weight = make()
    watch = WriteWatch(weight)
    torch.mm(weight, weight.t())
    assert not watch.changed(weight)
    WRITES[name](weight)
    assert watch.changed(weight)


@pytest.mark.parametrize("share", [torch.Tensor.numpy, torch.from_dlpack, lambda w: torch.from_dlpack(w.detach())])
def test_a_write_through_an_earlier_alias_is_seen(share):
    weight = large()
    assert not WriteWatch(weight).is_slow
    alias = share(weight)
    watch = WriteWatch(weight)
    assert watch.is_slow and not watch.changed(weight)
    alias[5, 5] = 7
    assert watch.changed(weight)


def test_a_write_to_a_mapped_file_is_seen(tmp_path):
    weight, other = (torch.from_file(str(tmp_path / "weight"), shared=True, size=2**13) for _ in range(2))
    weight = nn.Parameter(weight)
    watch = WriteWatch(weight)
    assert not watch.changed(weight)
    other[9] = -0.0
    assert watch.changed(weight)


def test_watches_of_one_tensor_are_independent():
    weight = large()
    first, second = WriteWatch(weight), WriteWatch(weight)
    del second
    assert not first.changed(weight)
    weight.data.add_(1)
    third = WriteWatch(weight)
    assert first.changed(weight) and not third.changed(weight)
    del first
    assert not third.changed(weight)


def test_the_last_watch_leaves_the_tensor_as_it_was():
    weight = large()
    address, watch = weight.data_ptr(), WriteWatch(weight)
    assert storages.is_copy_on_write(weight)
    del watch
    assert not storages.is_copy_on_write(weight) and weight.data_ptr() == address


def test_a_watched_buffer_can_grow():
    buffer = torch.tensor([torch.nan])
    watch = WriteWatch(buffer)
    assert not watch.changed(buffer)
    buffer.resize_(5).fill_(1)
    assert watch.changed(buffer)
