"""Which replicas have slowed down, from the time that their steps really take.

Each one's measured time is taken over the cost model's time for the same steps, so that batch sizes
and unlike cards cancel. It is then compared with the other replicas', so that an error that the
model makes everywhere changes nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_low

from mixfleet.executor.types import ReplicaStatus

HALF_LIFE_S = 15.0
EVIDENCE_S = 2.0  # of recent steps. Workers report their time up to a second late.
NOTICED = 0.8  # of the usual speed; anything faster is noise, or an error of the model
SLOWEST = 0.1  # it keeps a little work, or its recovery could not be seen


@dataclass
class _Recent:
    last: ReplicaStatus
    measured_s: float = 0.0
    predicted_s: float = 0.0


class StragglerDetector:
    """Keeps each replica's recent step times, measured and predicted."""

    def __init__(self) -> None:
        self._recent: dict[str, _Recent] = {}

    def speeds(self, statuses: Iterable[ReplicaStatus], elapsed_s: float) -> dict[str, float]:
        """What to multiply each replica's share by. `elapsed_s` is the time since the last call."""
        kept, before, self._recent = 0.5 ** (elapsed_s / HALF_LIFE_S), self._recent, {}
        for now in statuses:
            old = before.get(now.name)
            if not old or old.last.restarts != now.restarts:
                old = _Recent(now)
            self._recent[now.name] = _Recent(
                now,
                kept * old.measured_s + now.measured_step_s - old.last.measured_step_s,
                kept * old.predicted_s + now.predicted_step_s - old.last.predicted_step_s,
            )
        ratios = {
            name: recent.measured_s / recent.predicted_s
            for name, recent in self._recent.items()
            if recent.measured_s >= EVIDENCE_S and recent.predicted_s > 0
        }
        usual = median_low(ratios.values()) if ratios else 1.0
        speeds = {name: usual / ratios.get(name, usual) for name in self._recent}
        return {name: max(s, SLOWEST) if s < NOTICED else 1.0 for name, s in speeds.items()}
