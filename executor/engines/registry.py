"""Finds the code that runs an engine by the `server` that its profile names."""

from collections.abc import Callable

from mixfleet.executor.engines.base import Engine
from mixfleet.executor.engines.native.engine import NativeEngine
from mixfleet.executor.engines.native.speculation.ngrams import Corpus
from mixfleet.executor.engines.preflight import require_runnable
from mixfleet.executor.engines.vllm.engine import VllmEngine
from mixfleet.executor.launch.base import Launcher
from mixfleet.planner.plan.schema import Plan

ENGINES: dict[str, Callable[[Launcher, Corpus | None], Engine]] = {
    "native": NativeEngine,
    "vllm": lambda launcher, _: VllmEngine(launcher),  # it takes no corpus for its n-grams
}


def engine_for(plan: Plan, launcher: Launcher, corpus: Corpus | None) -> Engine:
    """The plan's engine. Raises InputError for a profile that only predicts."""
    if plan.engine.server not in ENGINES:
        require_runnable(plan, plan.engine.server)
    return ENGINES[plan.engine.server](launcher, corpus)
