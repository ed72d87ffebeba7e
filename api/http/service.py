"""What the endpoint has for each model, and how a request finds its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mixfleet.api.http.admission import AdmissionQueue
from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.metrics import Metrics
from mixfleet.api.http.openai.serving import ServedModel, unknown_model
from mixfleet.api.http.preprocessing import Preprocessor
from mixfleet.api.http.recording import RecentTraffic, TraceRecorder
from mixfleet.api.http.text.detokenizer import ChoiceDeltas
from mixfleet.executor.types import Backend, Failure, Generation


@dataclass(frozen=True)
class Service:
    """One model's replicas, queue and metrics. It shares none of them with another model."""

    backend: Backend
    model: ServedModel
    preprocessor: Preprocessor
    metrics: Metrics
    queue: AdmissionQueue
    recorder: TraceRecorder | None = None
    recent: RecentTraffic | None = None  # if the server follows its load

    @property
    def ready(self) -> bool:
        return any(replica.state == "ready" for replica in self.backend.status())

    @property
    def failures(self) -> list[Failure]:
        """The recent ones of its replicas and its requests, the latest first."""
        both = (*self.backend.failures, *self.queue.failures)
        return sorted(both, key=lambda failure: -failure.last_at)

    def observed(
        self, pieces: ChoiceDeltas, generation: Generation, arrived_s: float
    ) -> ChoiceDeltas:
        """Pass one choice's pieces through the recorders and the metrics."""
        for recorder in filter(None, (self.recorder, self.recent)):
            pieces = recorder.recorded(pieces, generation, arrived_s)
        return self.metrics.timed(pieces, len(generation.prompt), arrived_s)

    def status(self) -> dict[str, Any]:
        """Its part of /status. The dataclasses in it are frozen, so any thread may write them."""
        keys = ("waiting", "limit", "refused", "draining")
        return {
            "replicas": self.backend.status(),
            "queue": {key: getattr(self.queue, key) for key in keys} | {"held": self.backend.held},
            "failures": self.failures,
            "dropped_targets": self.backend.plan.dropped_targets,
        }


def service_named(services: Sequence[Service], name: str | None) -> Service:
    """The service of this model. Raises RequestError unless there is just one that it can mean."""
    names = [service.model.name for service in services]
    if name in names:
        return services[names.index(name)]
    if name is not None:
        raise unknown_model(name, names)
    if len(services) > 1:
        raise RequestError(f"Several models are served here: give one of {names}.", "model")
    return services[0]


async def service_for(services: Sequence[Service], body: bytes, tenant: str) -> Service:
    """The service that a request's body is for. A lone one checks the name for itself."""
    if len(services) == 1:
        return services[0]
    return service_named(services, await services[0].preprocessor.model_named(body, tenant))
