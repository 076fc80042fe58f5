import itertools

import pytest
import torch

from tilewise._tools.bench import timing


def test_rounds_are_interleaved_and_rotate_and_give_medians():
    order, times = [], {"a": iter([1, 9, 2]), "b": iter([5, 4, 6]), "c": iter([7, 7, 8])}
    timers = {name: lambda name=name: order.append(name) or next(times[name]) for name in times}
    assert timing.interleave(timers, rounds=3, rest_s=0, first=1) == {"a": 2, "b": 5, "c": 7}
    assert "".join(order) == "bca" + "cab" + "abc"


def test_race_gives_the_time_of_one_call(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        return lambda: now.__setitem__(0, now[0] + seconds)

    found = timing.race({"quick": taking(0.001), "slow": taking(0.1)}, "cpu", rest_s=0)
    assert found == pytest.approx({"quick": 1, "slow": 100})


def test_sustained_turns_are_mirrored_have_no_rest_between_and_time_their_second_half(monkeypatch):
    now, events = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing.time, "sleep", lambda seconds: events.append("rest"))

    def slowed_after_a_while(name):
        def step():
            now[0] += 1 / 64 if events[-32:] == [name] * 32 else 1 / 128
            events.append(name)

        return step

    timers = {name: timing.timer(slowed_after_a_while(name), "cpu") for name in "ab"}
    assert timers["a"]() == 1000 / 128
    events.clear()
    assert timing.sustain(timers, 1.0) == {"a": [1000 / 64] * 2, "b": [1000 / 64] * 2}
    turns = [(name, len(list(steps))) for name, steps in itertools.groupby(events)]
    assert [name for name, _ in turns] == ["a", "b", "a", "rest"]
    assert turns[0][1] >= 128


@pytest.mark.gpu
def test_a_graph_replays_the_work_without_calling_the_function():
    counter, calls = torch.zeros((), device="cuda"), []
    one_round = timing.timer(lambda: calls.append(counter.add_(1)), "cuda", graph_calls=4)
    counted, called = counter.item(), len(calls)
    one_round()
    assert len(calls) == called
    assert counter.item() >= counted + 4
