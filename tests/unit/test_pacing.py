"""Long work rests while others wait."""

import types

import pytest

from strata_jax.base import pacing


@pytest.mark.parametrize(
    ("others_wait", "seconds", "rested"), [(True, 0.05, 0.15), (False, 0.05, 0), (True, 0.001, 0)]
)
def test_work_rests_three_times_as_long_while_others_wait(monkeypatch, others_wait, seconds, rested):
    def work():
        for _ in range(round(seconds * 1000)):
            clock[0] += 0.001
            pacing.checkpoint()

    clock, rests, pace = [0.0], [], pacing.Throttle(lambda: others_wait)
    stopped = types.SimpleNamespace(thread_time=lambda: clock[0], monotonic=lambda: clock[0])
    monkeypatch.setattr(pacing, "time", stopped)
    monkeypatch.setattr(pace._cancelled, "wait", rests.append)
    pace.run(work)
    assert sum(rests) == pytest.approx(rested, abs=0.015) and max(rests, default=0) < 0.02
