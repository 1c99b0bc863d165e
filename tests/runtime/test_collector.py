import gc

import pytest

from fxgraft.runtime.collector import forget_pending_collection, run_compile, young_collections_only


def test_the_threshold_is_put_back_when_blocks_end_in_any_order_or_raise():
    before, first, second = gc.get_threshold(), young_collections_only(), young_collections_only()
    first.__enter__()
    with pytest.raises(KeyError), second:
        first.__exit__(None, None, None)
        assert gc.get_threshold()[2] > 1000 * before[2]
        raise KeyError
    assert gc.get_threshold() == before


@pytest.fixture
def usual_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(700, 10, 10)
    yield
    gc.set_threshold(*before)


def test_young_collections_are_put_off_in_a_compile_alone(usual_thresholds):
    with young_collections_only():
        assert run_compile(gc.get_threshold)[0] > 7000
        assert gc.get_threshold()[0] == 700


def test_a_threshold_that_is_set_during_a_compile_stays(usual_thresholds):
    run_compile(gc.set_threshold, 5000)
    assert gc.get_threshold() == (5000, 10, 10)


def test_what_the_program_has_frozen_stays_frozen():
    assert gc.get_freeze_count()  # By conftest.py.
    forget_pending_collection()
    assert gc.get_freeze_count()
