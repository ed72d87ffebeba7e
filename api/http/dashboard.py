"""The dashboard's routes. The page at / needs no key, and so holds no data."""

import asyncio
from functools import cache, partial
from time import monotonic

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from mixfleet.api.http.admission import AdmissionQueue
from mixfleet.api.http.metrics import Metrics
from mixfleet.api.pages.dashboard import live, shell
from mixfleet.api.pages.expectations import Expectations, expectations_of
from mixfleet.api.pages.readings import History, read
from mixfleet.executor.launch.process import in_process
from mixfleet.executor.types import Backend
from mixfleet.planner.plan.schema import Plan

_HEADERS = {"Cache-Control": "no-store", "X-Frame-Options": "DENY"}


def dashboard(
    backend: Backend, metrics: Metrics, queue: AdmissionQueue, model_name: str
) -> APIRouter:
    router, history, page = APIRouter(), History(monotonic()), cache(shell)
    simulating = asyncio.Lock()
    known: tuple[Plan, Expectations] | None = None

    async def plan_in_force() -> tuple[Plan, Expectations]:
        """A short simulation, once for each plan, and only if someone looks."""
        nonlocal known
        async with simulating:
            while not known or known[0] is not backend.plan:
                plan = backend.plan
                known = plan, await in_process(partial(expectations_of, plan))
            return known

    @router.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page(), headers=_HEADERS)

    @router.get("/dashboard")
    async def show_figures() -> Response:
        plan, expected = await plan_in_force()
        span = history.add(read(metrics.render().decode(), monotonic()))
        figures = live(model_name, plan, expected, backend.status(), queue, span, history.trend())
        return HTMLResponse(figures, headers=_HEADERS)

    return router
