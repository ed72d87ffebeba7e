"""The dashboard's routes. The page at / needs no key, and so holds no data."""

import asyncio
from collections.abc import Sequence
from functools import cache, partial

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from mixfleet.api.http.service import Service
from mixfleet.api.pages.dashboard import ModelView, live, shell
from mixfleet.api.pages.expectations import Expectations, expectations_of
from mixfleet.executor.launch.process import in_process
from mixfleet.planner.plan.schema import Plan

_HEADERS = {"Cache-Control": "no-store", "X-Frame-Options": "DENY"}


class _Panel:
    """One model's part of the dashboard."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._simulating = asyncio.Lock()
        self._known: tuple[Plan, Expectations] | None = None

    async def view(self) -> ModelView:
        service, (plan, expected) = self._service, await self._plan_in_force()
        return ModelView(
            name=service.model.name,
            plan=plan,
            expected=expected,
            statuses=service.backend.status(),
            queue=service.queue,
            held=service.backend.held,
            failures=service.failures,
            recent=service.metrics.recent(),
            span=service.metrics.span(),
            trend=service.metrics.history.trend(),
        )

    async def _plan_in_force(self) -> tuple[Plan, Expectations]:
        """A short simulation, once for each plan, and only if someone looks."""
        async with self._simulating:
            while not self._known or self._known[0] is not self._service.backend.plan:
                plan = self._service.backend.plan
                self._known = plan, await in_process(partial(expectations_of, plan))
            return self._known


def dashboard(services: Sequence[Service]) -> APIRouter:
    router, page, panels = APIRouter(), cache(shell), [_Panel(each) for each in services]

    @router.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page(), headers=_HEADERS)

    @router.get("/dashboard")
    async def show_figures() -> Response:
        views = await asyncio.gather(*(panel.view() for panel in panels))
        return HTMLResponse(live(views), headers=_HEADERS)

    return router
