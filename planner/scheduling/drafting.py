"""How many tokens to draft in speculative decoding, from live acceptance and batch size.

depth = policy.depth(scheduler.decodes_per_step)    # once a step: propose at most so many
policy.record(step, outputs)                        # beside `finish_step`
"""

from collections.abc import Callable, Sequence
from functools import cache

from mixfleet.planner.plan.placement import Speculation
from mixfleet.planner.scheduling.request import Step

MEMORY = 200  # verdicts on drafts: about how many the acceptance is taken over
PROBE_EVERY = 16  # steps, while backed off
_PRIOR = 10  # verdicts that the plan's acceptance counts for


class DraftPolicy:
    """Chooses the draft depth with the most tokens a second, up to the plan's.

    `step_s(decodes, depth)` predicts a step's time; `ReplicaCost.decode_s` is one.
    """

    def __init__(self, speculation: Speculation, step_s: Callable[[int, int], float]) -> None:
        self._deepest = speculation.tokens
        self._step_s = cache(step_s)
        self._accepted, self._judged = speculation.acceptance * _PRIOR, float(_PRIOR)
        self._idle_steps = 0

    @property
    def acceptance(self) -> float:
        """The recent chance that one more draft token is accepted."""
        return self._accepted / self._judged

    def depth(self, decodes: int) -> int:
        """How many tokens to draft for each request, in a step of so many decodes.

        It is zero where drafts are a loss, except for an occasional probe to see if they still are.
        """
        speeds, gain, acceptance = [], 0.0, self.acceptance
        for depth in range(self._deepest + 1):
            gain += acceptance**depth
            speeds.append(gain / self._step_s(max(decodes, 1), depth))
        best = speeds.index(max(speeds))
        if best:
            self._idle_steps = 0
            return best
        self._idle_steps += 1
        return 1 if self._idle_steps % PROBE_EVERY == 0 else 0

    def record(self, step: Step, outputs: Sequence[Sequence[int]]) -> None:
        """Update the acceptance. Drafts after a rejected one were never judged, so do not count."""
        accepted = judged = 0
        for request, output in zip(step.decodes, outputs, strict=False):
            if drafts := step.drafts.get(request):
                accepted += len(output) - 1
                judged += min(len(output), len(drafts))
        kept = (1 - 1 / MEMORY) ** judged
        self._accepted = self._accepted * kept + accepted
        self._judged = self._judged * kept + judged
