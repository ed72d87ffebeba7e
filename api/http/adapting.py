"""`serve --adapt`: watches each model's traffic, and moves to a better plan where that pays."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from functools import partial

from mixfleet.api.http.service import Service
from mixfleet.common.errors import MixfleetError
from mixfleet.executor.joint_deployment import JointDeployment
from mixfleet.executor.launch.process import in_process
from mixfleet.planner.adapting import WORTH_MOVING, Seen, headrooms_under, propose
from mixfleet.planner.options import Disaggregate
from mixfleet.planner.plan.diff import diff

log = logging.getLogger(__name__)

FIRST_PATIENCE, MOST_PATIENCE = 2, 32  # windows in a row in which a model must fall short
QUIET_WINDOWS = 12  # in a row, after which the patience is halved
_MOST_SLOWDOWN = 16.0


class Patience:
    """Tells when a shortfall has lasted long enough to act on. Each act doubles that."""

    def __init__(self) -> None:
        self.windows, self.short = FIRST_PATIENCE, 0
        self._quiet = 0

    def observe(self, *, short: bool) -> bool:
        """Count one window, and return whether it is time to plan again."""
        self.short, self._quiet = (self.short + 1, 0) if short else (0, self._quiet + 1)
        if self._quiet == QUIET_WINDOWS:
            self.windows, self._quiet = max(self.windows // 2, FIRST_PATIENCE), 0
        return self.short >= self.windows

    def acted(self) -> None:
        self.windows, self.short = min(2 * self.windows, MOST_PATIENCE), 0


class LoadFollower:
    """Decides once in each window, and logs each decision with its figures."""

    def __init__(
        self, deployment: JointDeployment, window_s: float, disaggregate: Disaggregate | None = None
    ) -> None:
        self._deployment, self._window_s, self._disaggregate = deployment, window_s, disaggregate
        self._patience = Patience()
        self._short_since_s = self._payback_s = 0.0
        self._totals: dict[str, tuple[int, float, float]] = {}

    async def follow(self, services: Sequence[Service]) -> None:
        while True:
            self._look(services, 1)  # what came during a decision or a move is not typical
            started_s = time.monotonic()
            await asyncio.sleep(self._window_s)
            try:
                await self._decide(self._look(services, time.monotonic() - started_s), started_s)
            except MixfleetError as error:
                self._patience.acted()
                log.error("Adapting: the plan stays, as a new one failed: %s", error)

    def _look(self, services: Sequence[Service], span_s: float) -> dict[str, Seen]:
        """Each model's traffic since the last look."""
        seen = {}
        for service in services:
            assert service.recent
            name, statuses = service.backend.plan.served_name, service.backend.status()
            totals = (
                service.queue.overflowed,
                sum(each.measured_step_s for each in statuses),
                sum(each.predicted_step_s for each in statuses),
            )
            before, self._totals[name] = self._totals.get(name, totals), totals
            refused, measured_s, predicted_s = (a - b for a, b in zip(totals, before, strict=True))
            slowdown = measured_s / predicted_s if min(measured_s, predicted_s) > 0 else 1.0
            slowdown = min(max(slowdown, 1 / _MOST_SLOWDOWN), _MOST_SLOWDOWN)
            arrivals, finished = service.recent.take()
            seen[name] = Seen((arrivals + refused) / span_s, finished, slowdown)
        return seen

    async def _decide(self, seen: Mapping[str, Seen], started_s: float) -> None:
        deployment, plan = self._deployment, self._deployment.plan
        if missing := deployment.missing_hosts:
            log.warning("Adapting: the plan stays while %s is gone.", ", ".join(sorted(missing)))
            return
        present = await in_process(partial(headrooms_under, plan, seen))
        figures = "; ".join(
            f"{name} gets {each.requests_per_s:.3g} requests/s, headroom {present[name]:.2f}"
            if each.requests_per_s
            else f"{name} gets no requests"
            for name, each in seen.items()
        )
        due = self._patience.observe(short=min(present.values()) < 1)
        if self._patience.short <= 1:
            self._short_since_s, self._payback_s = started_s, 0.0
        lasted_s = time.monotonic() - self._short_since_s
        if not self._patience.short:
            log.warning("Adapting: %s. The plan stays, as it holds that.", figures)
            return
        if not due or lasted_s < self._payback_s:
            log.warning(
                "Adapting: %s. The plan stays, as that has lasted %.0f s.", figures, lasted_s
            )
            return

        reload_s, roles = deployment.load_s, self._disaggregate
        proposal = await in_process(partial(propose, plan, seen, present, reload_s, roles))
        would = ", ".join(
            f"{name} {each:.2f}"
            for name, each in proposal.headrooms.items()
            if seen[name].requests_per_s
        )
        figures += f". A new plan would give {would}"
        if min(proposal.headrooms.values()) <= WORTH_MOVING * min(present.values()):
            self._patience.acted()
            log.warning("Adapting: %s. The plan stays, as that gains too little.", figures)
            return
        self._payback_s = proposal.payback_s
        figures += f", and repay {reload_s:.0f} s of reloading in {proposal.payback_s:.0f} s"
        if lasted_s < proposal.payback_s:
            log.warning(
                "Adapting: %s. The plan stays until the load has lasted that long.", figures
            )
            return
        changes = diff(plan, proposal.plan).models
        stop = ", ".join(each.name for model in changes for each in model.stop) or "none"
        start = ", ".join(f"{e.name} on {' '.join(e.cards)}" for m in changes for e in m.start)
        log.warning("Adapting: %s. Moving: stop %s; start %s.", figures, stop, start or "none")
        self._patience.acted()
        if await deployment.move_to(proposal.plan, basis=plan):
            log.warning("Adapting: the new plan is in force.")
        else:
            log.warning("Adapting: no move was made, as another plan came into force meanwhile.")
