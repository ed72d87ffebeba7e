"""One replica's running totals. Steps are noted as they finish, and priced many at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mixfleet.executor.engines.native.scheduled import ScheduledRequest
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.scheduling.request import Step

MOST_UNPRICED = 1024


@dataclass
class Totals:
    """The counters of a `ReplicaStatus` that the driver keeps itself."""

    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    hand_offs: int = 0
    hand_off_s: float = 0.0
    hand_off_failures: int = 0
    hand_off_error: str | None = None
    predicted_step_s: float = 0.0
    useful_flops: float = 0.0
    bytes_read: float = 0.0


class Meter:
    """Counts a replica's steps, and what the cost model says that they took."""

    def __init__(self, cost: ReplicaCost) -> None:
        self.totals = Totals()
        self._cost = cost
        self._unpriced: list[tuple[StepSize, StepSize, int]] = []

    def note(
        self,
        step: Step,
        outputs: Sequence[Sequence[int]],
        depth: int,
        scheduled_by_id: Mapping[int, ScheduledRequest],
    ) -> None:
        """Count a finished step. `depth` is how far the draft model ran ahead."""
        decodes, sampled = len(step.decodes), len(step.sampled)
        drafted = sum(map(len, step.drafts.values()))
        accepted = sum(map(len, outputs)) - sampled
        tokens = pairs = new_tokens = new_pairs = 0.0
        for chunk in step.chunks:
            end = chunk.start + len(chunk.tokens)
            tokens += len(chunk.tokens)
            pairs += _pairs(chunk.start, end)
            if scheduled := scheduled_by_id.get(chunk.request.id):
                # All of an output but its last token has been computed before.
                inflight = scheduled.inflight
                known = len(inflight.prompt) + len(inflight.output) - 1 if inflight.output else 0
                first = min(max(chunk.start, known, inflight.reached), end)
                new_tokens += end - first
                new_pairs += _pairs(first, end)
                inflight.reached = max(inflight.reached, end)
        context = sum(step.positions) + decodes
        done = StepSize(decodes, context, tokens, pairs, sampled + drafted, drafted)
        useful = StepSize(decodes, context, new_tokens, new_pairs, sampled + accepted, accepted)
        self._unpriced.append((done, useful, depth))
        self.totals.steps += 1
        self.totals.drafted_tokens += drafted
        self.totals.accepted_tokens += accepted
        if len(self._unpriced) == MOST_UNPRICED:
            self.read()

    def read(self) -> Totals:
        totals, cost = self.totals, self._cost
        if not self._unpriced:
            return totals
        dones, usefuls, depths = (np.array(c, float) for c in zip(*self._unpriced, strict=True))
        self._unpriced.clear()
        done, useful = StepSize(*dones.T), StepSize(*usefuls.T)
        for stage in cost.stages:
            totals.predicted_step_s += float(np.sum(stage.step_s(done)))
            totals.useful_flops += float(np.sum(stage.flops(useful)))
            totals.bytes_read += float(np.sum(stage.bytes_read(done)))
        if cost.draft:
            for depth in set(depths) - {0}:
                drafting = StepSize(*dones[depths == depth].T)
                totals.predicted_step_s += float(np.sum(cost.draft.step_s(drafting, int(depth))))
        return totals


def _pairs(start: int, end: int) -> float:
    return (end - start) * (start + end + 1) / 2
