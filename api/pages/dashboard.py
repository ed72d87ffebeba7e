"""The dashboard: a shell that holds no data, and the live part that it asks for."""

from base64 import b64encode
from collections.abc import Sequence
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


def live(
    model_name: str,
    plan: Plan,
    expected: Expectations,
    statuses: Sequence[ReplicaStatus],
    queue: AdmissionQueue,
    span: MetricsSpan,
    trend: Trend,
) -> str:
    placed = {replica.name: replica for replica in plan.replicas}
    troubled_first = sorted(statuses, key=lambda status: status.state == "ready")
    rates = (rate for line in trend for _, rate in line)
    return render(
        "live.html",
        model_name=model_name,
        plan=plan,
        expected=expected,
        replicas=[(s, placed.get(s.name), _condition(s)) for s in troubled_first],
        ready=sum(status.state == "ready" for status in statuses),
        queue=queue,
        span=span,
        trend=trend,
        axis=linear_axis([plan.predicted.output_tokens_per_s, *rates]),
        colours=colours_of(plan.fleet),
    )


def _condition(status: ReplicaStatus) -> str:
    again = status.state == "loading" and (status.error or status.restarts)
    return "restarting" if again else status.state
