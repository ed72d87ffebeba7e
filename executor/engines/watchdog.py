"""Notices a worker that is frozen, or a replica that is stuck. The collective library cannot.

It counts its own ticks instead of reading a clock, so that a pause of the front process, or of the
whole machine, is not taken for the workers' silence.
"""

from collections.abc import Iterable

from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.plan.placement import Replica

HEARTBEAT_S = 1.0
SILENCE_S = 6.0
STARTING_SILENCE_S = 120.0  # loading a library holds up every thread
STARTING_DEADLINE_S = 300.0  # for one link or one layer


def step_deadline_s(replica: Replica, fleet: Fleet) -> float:
    """A time far longer than a full step can take. A weight's byte is at most one FLOP a token."""
    at_peak_s = sum(
        rank.memory.weights_bytes * replica.limits.max_batch_tokens / flops
        for stage in replica.stages
        for rank in stage.cards
        if (flops := fleet.cards[rank.id].type.flops(stage.dtype))
    )
    return 60 + 50 * at_peak_s


class Watchdog:
    """Times the heartbeats, start-up and steps of one native replica."""

    def __init__(self, cards: Iterable[str], step_deadline_s: float) -> None:
        self._step_deadline_s = step_deadline_s
        self._silent_s = dict.fromkeys(cards, 0.0)
        self._starting = dict.fromkeys(self._silent_s, "starting")
        self._stalled_s = 0.0

    @property
    def all_ready(self) -> bool:
        return not self._starting

    def heard(self, card: str) -> None:
        self._silent_s[card] = 0

    def starting(self, card: str, activity: str) -> None:
        self._starting[card] = activity
        self.progressed()

    def ready(self, card: str) -> None:
        del self._starting[card]
        self.progressed()

    def progressed(self) -> None:
        self._stalled_s = 0

    def tick(self, busy: bool) -> str | None:
        """Let HEARTBEAT_S pass, and say what is wrong, if anything.

        `busy` means a step in flight.
        """
        for card in self._silent_s:
            self._silent_s[card] += HEARTBEAT_S
            limit_s = STARTING_SILENCE_S if card in self._starting else SILENCE_S
            if self._silent_s[card] > limit_s:
                return f"the worker on {card} has been silent for {limit_s:.0f} s"
        self._stalled_s = self._stalled_s + HEARTBEAT_S if busy or self._starting else 0
        if self._starting and self._stalled_s > STARTING_DEADLINE_S:
            stuck = "; ".join(f"{card} is {activity}" for card, activity in self._starting.items())
            return f"nothing has moved for {STARTING_DEADLINE_S:.0f} s ({stuck})"
        if self.all_ready and self._stalled_s > self._step_deadline_s:
            return f"no step has finished for {self._step_deadline_s:.0f} s"
        return None
