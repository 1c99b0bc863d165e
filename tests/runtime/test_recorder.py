"""The calls that the recorder makes of `torch.cuda`, which is imitated with the habits that its source shows."""

import contextlib
import itertools
import types

import pytest
import torch

from fxgraft.runtime import recordings


@pytest.fixture
def events(monkeypatch):
    events, pools = [], itertools.count()

    class Graph:
        def pool(self):
            return self.own_pool

        def replay(self):
            pass

    @contextlib.contextmanager
    def graph(recorded, pool, stream, capture_error_mode):
        recorded.own_pool = pool
        events.append(("capture", pool, stream))
        yield

    imitated = {
        "Stream": lambda device: f"a side stream of {device}",
        "current_stream": lambda device: types.SimpleNamespace(wait_stream=lambda other: events.append("wait")),
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
        "graph_pool_handle": pools.__next__,
        "CUDAGraph": Graph,
        "graph": graph,
    }
    for name, value in imitated.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(recordings.cuda, "abandon_capture", lambda device, pool: events.append(("abandon", pool)))
    return events


def test_graphs_share_a_pool_while_one_lives_and_use_their_own_gpus_stream(events):
    recorder = recordings.Recorder(torch.device("cuda", 1))
    kept = [recorder.record(tuple, []) for _ in range(2)]
    kept.clear()
    recorder.record(tuple, [])
    assert events == [("capture", pool, "a side stream of cuda:1") for pool in (0, 0, 1)]


def test_a_failure_is_cleared_up_and_its_pool_left(events):
    recorder = recordings.Recorder(torch.device("cpu"))
    kept = [recorder.record(tuple, [])]
    with pytest.raises(ZeroDivisionError):
        recorder.record(lambda: 1 / 0, [])
    kept.append(recorder.record(tuple, []))
    assert [event[:2] for event in events[1:]] == [("capture", 0), ("abandon", 0), ("capture", None), ("capture", 1)]


def test_the_code_is_captured_in_the_callers_inference_mode(events):
    with torch.inference_mode():
        cache = torch.zeros(2)
        recordings.Recorder(torch.device("cpu")).record(cache.add_, [1])
    assert cache.tolist() == [1, 1]


def test_a_replay_on_another_stream_waits_for_the_last(events):
    recordings.Recorder(torch.device("cpu")).wait_for_last_replay()
    assert events == ["wait"]
