"""Picks the engine that a plan was made for."""

from mixfleet.executor.engines.base import Engine
from mixfleet.executor.engines.native.engine import NativeEngine
from mixfleet.executor.engines.native.speculation.ngrams import Corpus
from mixfleet.executor.engines.vllm.engine import VllmEngine
from mixfleet.executor.launch.base import Launcher
from mixfleet.planner.engine_support import server_of
from mixfleet.planner.plan.schema import Plan


def engine_for(plan: Plan, launcher: Launcher, corpus: Corpus | None) -> Engine:
    if server_of(plan.engine) == "vllm":
        return VllmEngine(launcher)
    return NativeEngine(launcher, corpus)
