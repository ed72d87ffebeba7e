"""The dashboard: a shell that holds no data, and the live part that it asks for."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from mixfleet.api.http.admission import AdmissionQueue
from mixfleet.api.pages.chart import linear_axis
from mixfleet.api.pages.expectations import Expectations
from mixfleet.api.pages.readings import MetricsSpan, Trend
from mixfleet.api.pages.rendering import colours_of, render
from mixfleet.executor.types import ReplicaStatus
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
    span: MetricsSpan
    trend: Trend

    @property
    def ready(self) -> int:
        return sum(status.state == "ready" for status in self.statuses)


def live(views: Sequence[ModelView]) -> str:
    """Each model's figures. Where there are several, a table of them all comes first."""
    if len(views) == 1:
        return _figures(views[0], "")
    parts = (_figures(view, f"-{index}") for index, view in enumerate(views))
    return render("models.html", views=views) + "".join(parts)


def _figures(view: ModelView, id_suffix: str) -> str:
    plan = view.plan
    placed = {replica.name: replica for replica in plan.replicas}
    troubled_first = sorted(view.statuses, key=lambda status: status.state == "ready")
    rates = (rate for line in view.trend for _, rate in line)
    return render(
        "live.html",
        model_name=view.name,
        plan=plan,
        expected=view.expected,
        replicas=[(s, placed.get(s.name), _condition(s)) for s in troubled_first],
        ready=view.ready,
        queue=view.queue,
        span=view.span,
        trend=view.trend,
        axis=linear_axis([plan.predicted.output_tokens_per_s, *rates]),
        colours=colours_of(plan.fleet),
        id_suffix=id_suffix,
    )


def _condition(status: ReplicaStatus) -> str:
    again = status.state == "loading" and (status.error or status.restarts)
    return "restarting" if again else status.state
