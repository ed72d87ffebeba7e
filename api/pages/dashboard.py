"""The dashboard: a shell that holds no data, and the live part that it asks for."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal

from mixfleet.api.http.admission import AdmissionQueue
from mixfleet.api.http.history import MetricsSpan, Trend
from mixfleet.api.http.metrics import Recent
from mixfleet.api.pages.chart import linear_axis
from mixfleet.api.pages.expectations import Expectations
from mixfleet.api.pages.rendering import colours_of, render
from mixfleet.api.reports.efficiency import of_cards_in_use, predicted_efficiency
from mixfleet.api.reports.formatting import counted
from mixfleet.executor.types import Failure, ReplicaStatus
from mixfleet.planner.plan.schema import Plan


def shell() -> str:
    """The dashboard's page. Its content security policy lets only its own script run."""
    script = render("dashboard.js")
    digest = b64encode(sha256(script.encode()).digest()).decode()
    return render("dashboard.html", script=script, digest=digest)


@dataclass(frozen=True)
class ModelView:
    """What is known of one model just now."""

    name: str
    plan: Plan
    expected: Expectations
    statuses: Sequence[ReplicaStatus]
    queue: AdmissionQueue
    held: int  # accepted requests that are on no replica
    failures: Sequence[Failure]
    recent: Recent
    span: MetricsSpan
    trend: Trend

    @property
    def ready(self) -> int:
        return sum(status.state == "ready" for status in self.statuses)

    @property
    def health(self) -> Literal["ready", "degraded", "failed"]:
        """Whether all of its replicas take requests, or some, or none."""
        if not self.ready or self.queue.draining:
            return "failed"
        return "ready" if self.ready == len(self.statuses) else "degraded"

    @property
    def refused(self) -> int:
        """How many requests got a 503 in the span."""
        return round(self.span.gain("requests_refused_total"))

    @property
    def trouble(self) -> str | None:
        """The worst that is wrong, of all that can be while every replica is ready."""
        readings = (self.span.then, self.span.now)
        errors = [each.of("request_success_total").get("error", 0) for each in readings]
        troubles = {
            "requests refused": self.refused,
            "requests failed": errors[1] > errors[0],
            "KV transfers failing": any(status.hand_off_error for status in self.statuses),
            "latency targets dropped": self.plan.dropped_targets,
            "a replica has slowed": any(status.speed < 1 for status in self.statuses),
        }
        return next((words for words, is_so in troubles.items() if is_so), None)


def live(views: Sequence[ModelView]) -> str:
    """Each model's figures. Where there are several, a table of them all comes first."""
    colours = colours_of(*(view.plan.fleet for view in views))
    if len(views) == 1:
        parts = [_figures(views[0], colours, "")]
    else:
        parts = [render("models.html", views=views)]
        parts += (_figures(view, colours, f"-{index}") for index, view in enumerate(views))
    health, words = _overall(views)
    return render("health.html", health=health, words=words) + "".join(parts)


def _overall(views: Sequence[ModelView]) -> tuple[str, str]:
    """The worst health of any model, and a few words on it for the page's pill."""
    if any(view.queue.draining for view in views):
        return "failed", "shutting down"
    if down := sum(not view.ready for view in views):
        some = f"{down} of {len(views)} models down"
        return "failed", "no replica ready" if down == len(views) else some
    if missing := sum(len(view.statuses) - view.ready for view in views):
        return "degraded", f"{counted(missing, 'replica')} not ready"
    if trouble := next(filter(None, (view.trouble for view in views)), None):
        return "degraded", trouble
    return "ready", "live"


def _figures(view: ModelView, colours: Mapping[str, str], id_suffix: str) -> str:
    plan = view.plan
    placed = {replica.name: replica for replica in plan.replicas}
    troubled_first = sorted(view.statuses, key=lambda status: status.state == "ready")
    rates = (rate for _, rate in view.trend)
    return render(
        "live.html",
        view=view,
        plan=plan,
        expected=view.expected,
        measured=of_cards_in_use(plan, view.recent.mfu, view.recent.tokens_per_gpu_s),
        planned=predicted_efficiency(plan),
        replicas=[(s, placed.get(s.name), _condition(s)) for s in troubled_first],
        queue=view.queue,
        span=view.span,
        axis=linear_axis([plan.predicted.output_tokens_per_s, *rates]),
        colours=colours,
        id_suffix=id_suffix,
    )


def _condition(status: ReplicaStatus) -> str:
    if status.external and status.error and status.state in ("loading", "failed"):
        return "down"
    again = status.state == "loading" and (status.error or status.restarts)
    return "restarting" if again else status.state
