import gc

import pytest

from fxgraft.runtime.collector import young_collections_only


def test_the_threshold_is_put_back_when_blocks_end_in_any_order_or_raise():
    before, first, second = gc.get_threshold(), young_collections_only(), young_collections_only()
    first.__enter__()
    with pytest.raises(KeyError), second:
        first.__exit__(None, None, None)
        assert gc.get_threshold()[2] > 1000 * before[2]
        raise KeyError
    assert gc.get_threshold() == before
