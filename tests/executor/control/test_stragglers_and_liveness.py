"""The two judgements that a deployment makes over time: who is slow, and who is gone."""

from dataclasses import replace

import pytest

from mixfleet.executor.control.replica_set import BACK_S, GONE_S, HostLiveness
from mixfleet.executor.control.stragglers import SLOWEST, StragglerDetector
from mixfleet.executor.types import ReplicaStatus


class Replicas:
    def __init__(self, count):
        self._pace = StragglerDetector()
        self.statuses = [ReplicaStatus(f"r{n}", "ready", 0, 0, 0, 0, 0, ()) for n in range(count)]

    def work(self, seconds, *ratios):
        """Each is busy throughout at this many times the predicted time, or idle for None."""
        for _ in range(seconds):
            self.statuses = [
                replace(
                    status,
                    measured_step_s=status.measured_step_s + 1,
                    predicted_step_s=status.predicted_step_s + 1 / ratio,
                )
                if ratio
                else status
                for status, ratio in zip(self.statuses, ratios, strict=True)
            ]
            speeds = self._pace.speeds(self.statuses, 1)
        return list(speeds.values())


def test_only_a_replica_slower_than_the_others_is_corrected():
    replicas = Replicas(3)
    assert replicas.work(60, 3, 3.3, 2) == [1, 1, 1]
    assert replicas.work(120, 3, 9, 3) == pytest.approx([1, 1 / 3, 1], rel=0.05)
    assert replicas.work(200, 3, 300, 3) == [1, SLOWEST, 1]
    assert replicas.work(60, 3, 3, 3) == [1, 1, 1]


def test_a_verdict_lapses_without_fresh_steps_or_at_a_restart():
    replicas = Replicas(2)
    assert replicas.work(30, 1, 4) == pytest.approx([1, 0.25])
    assert replicas.work(90, 1, None) == [1, 1]
    assert replicas.work(30, 1, 4)[1] < 1
    replicas.statuses[1] = replace(replicas.statuses[1], restarts=1)
    assert replicas.work(1, 1, 4) == [1, 1]


def test_a_host_must_stay_gone_and_stay_back():
    absences, none, a = HostLiveness(), frozenset(), frozenset("a")
    assert absences.settled(a, none, 0) == none
    assert absences.settled(none, none, GONE_S - 1) == none  # it flapped
    assert absences.settled(a, none, GONE_S) == none
    assert absences.settled(a, none, 2 * GONE_S) == a
    assert absences.settled(none, a, 2 * GONE_S + 1) == a
    assert absences.settled(none, a, 2 * GONE_S + 1 + BACK_S) == none
