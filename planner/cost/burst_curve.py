"""How much spare capacity a trace's bursts need, by a fluid queue."""

import numpy as np

from mixfleet.hardware_profiles.fleet import Role
from mixfleet.planner.cost.amounts import Amount
from mixfleet.planner.workload.workload import Workload

_BURST_CAPACITIES = np.geomspace(1, 10_000, 64)  # over a trace's mean load


class BurstCurve:
    """The mean utilization that a trace's bursts leave a server, against the wait that is allowed.

    The fleet is taken for one fluid queue of prompt tokens, or of output tokens. The trace is run
    through it at many capacities, for the wait at the percentile.
    """

    def __init__(self, workload: Workload, phase: Role, percentile: float) -> None:
        traffic = workload.traffic
        assert traffic
        prompts, outputs = np.array(traffic.input_tokens), np.array(traffic.output_tokens)
        served = prompts + outputs <= workload.longest
        work = workload.traffic_prefills / workload.prefill_tokens
        if phase == "decode":
            work = outputs / workload.output_tokens
        work = np.where(served, work, 0.0)
        times = np.array(traffic.arrivals_s) * traffic.recorded_requests_per_s
        self._times, self._work_before = times, np.append(0, np.cumsum(work))
        self._percentile = percentile
        self._capacities = max(traffic.intensity, 1) * _BURST_CAPACITIES
        # Lindley's recursion, for every capacity at once: the work that each request finds ahead.
        surplus = np.cumsum(work) - work - np.outer(self._capacities, times)
        ahead = surplus - np.minimum.accumulate(surplus, axis=1)
        self._waits = np.percentile(ahead, percentile, axis=1) / self._capacities

    def load(self, wait: Amount) -> Amount:
        """The utilization at which the wait is at most so many mean gaps between arrivals."""
        return np.interp(wait, self._waits[::-1], 1 / self._capacities[::-1])

    def peak(self, span: float) -> float:
        """The work that comes in so many mean gaps after a request, over the mean, at the tail."""
        ends = np.searchsorted(self._times, self._times + span, side="right")
        following = self._work_before[ends] - self._work_before[1:]
        return max(float(np.percentile(following, self._percentile)) / span, 1.0)
