"""The dashboard's routes. The page at / needs no key, and so holds no data."""

import asyncio
import logging
from collections.abc import Sequence
from functools import cache, partial

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from mixfleet.api.http.service import Service
from mixfleet.api.pages.dashboard import ModelView, live, shell
from mixfleet.api.pages.expectations import UNKNOWN, Expectations, expectations_of
from mixfleet.executor.launch.process import in_process
from mixfleet.planner.plan.schema import Plan

log = logging.getLogger(__name__)

PREDICTIONS_WAIT_S = 1.0
_HEADERS = {"Cache-Control": "no-store", "X-Frame-Options": "DENY"}


class _Panel:
    """One model's part of the dashboard."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._simulated: Plan | None = None
        self._simulation: asyncio.Task[Expectations] | None = None

    def view(self) -> ModelView:
        service = self._service
        return ModelView(
            name=service.model.name,
            plan=service.backend.plan,
            expected=self._expected(),
            statuses=service.backend.status(),
            queue=service.queue,
            held=service.backend.held,
            failures=service.failures,
            recent=service.metrics.recent(),
            span=service.metrics.span(),
            trend=service.metrics.history.trend(),
        )

    async def prepare(self) -> None:
        """Wait a little for a short simulation, which runs once for each plan that is looked at.

        A lost host brings a new plan, and the figures must not go missing just then.
        """
        plan = self._service.backend.plan
        if not self._simulation or self._simulated is not plan:
            self._simulated = plan
            self._simulation = asyncio.create_task(in_process(partial(expectations_of, plan)))
            self._simulation.add_done_callback(_log_failure)
        await asyncio.wait([self._simulation], timeout=PREDICTIONS_WAIT_S)

    def _expected(self) -> Expectations:
        simulation, current = self._simulation, self._simulated is self._service.backend.plan
        if current and simulation and simulation.done() and not simulation.exception():
            return simulation.result()
        return UNKNOWN


def _log_failure(simulation: asyncio.Task[Expectations]) -> None:
    if not simulation.cancelled() and (error := simulation.exception()):
        log.error("The dashboard has no predictions for its replicas: %s", error)


def dashboard(services: Sequence[Service]) -> APIRouter:
    router, page, panels = APIRouter(), cache(shell), [_Panel(each) for each in services]

    @router.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page(), headers=_HEADERS)

    @router.get("/dashboard")
    async def show_figures() -> Response:
        await asyncio.gather(*(panel.prepare() for panel in panels))
        return HTMLResponse(live([panel.view() for panel in panels]), headers=_HEADERS)

    return router
