"""The calls that the recorder and the timer make of `torch.cuda`, which is imitated as its source shows it."""

import contextlib
import itertools
import types

import pytest
import torch

from fxgraft.runtime import recordings
from fxgraft.tune.trials import timed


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


def test_a_kernel_is_timed_by_the_events_of_its_gpus(monkeypatch):
    milliseconds = {"cuda:0": 0, "cuda:1": 0}

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def synchronize(self):
            self.has_happened = self.at

        def elapsed_time(self, end):
            return end.has_happened - self.at

    def current_stream(gpu):
        return types.SimpleNamespace(record_event=lambda event: vars(event).update(at=milliseconds[gpu]) or event)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    assert timed(lambda: milliseconds.update({"cuda:0": 250, "cuda:1": 500}), list(milliseconds)) == 0.5
