"""Refusals that come before any work: of a plan, of a card that is too full, of a request."""

from collections.abc import Sequence

from mixfleet.common.errors import InputError
from mixfleet.common.units import format_bytes
from mixfleet.executor.types import Generation
from mixfleet.planner.engines.capabilities import EngineCapabilities
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.placement import Rank
from mixfleet.planner.plan.schema import Plan


def require_runnable(plan: Plan, server: str = "native") -> None:
    reason = capabilities_of(plan.engine).plan_refusal(plan)
    if plan.engine.server not in (server, "none"):
        reason = f"it is for the {plan.engine.name} engine, and this takes a plan for {server}"
    if reason:
        raise InputError(f"This plan cannot be served: {reason}.")


def require_memory(ranks: Sequence[Rank], free_bytes: int) -> None:
    """These ranks draw on one pool of memory."""
    needed_bytes = sum(rank.memory.used_bytes for rank in ranks)
    if needed_bytes > free_bytes:
        raise InputError(
            f"The plan needs {format_bytes(needed_bytes)} on {', '.join(r.id for r in ranks)}, "
            f"but only {format_bytes(free_bytes)} is free: "
            f"{format_bytes(needed_bytes - free_bytes)} short. "
            "End what else uses it, or set 'reserved' in the fleet file and plan again."
        )


def require_valid(
    generation: Generation, engine: EngineCapabilities, vocab: int, max_context: int
) -> None:
    """Refuse a request that a worker could not run, as it would fail all others on its replica."""
    prompt, sampling = generation.prompt, generation.sampling
    if not prompt or generation.max_tokens < 1:
        raise InputError("A request needs at least one prompt token and one output token.")
    if (tokens := len(prompt) + generation.max_tokens) > max_context:
        raise InputError(
            f"The prompt and output come to {tokens:,} tokens, "
            f"and no replica holds more than {max_context:,}."
        )
    if min(prompt) < 0 or max(prompt) >= vocab:
        raise InputError(f"Token ids must be from 0 to {vocab - 1:,}.")
    if not (sampling.temperature >= 0 and 0 <= sampling.top_p <= 1 and sampling.top_k >= 0):
        raise InputError("temperature and top_k must not be negative, and top_p is from 0 to 1.")
    if steering := sampling.steering:
        if not all(0 <= token < vocab for token, _ in steering.logit_bias):
            raise InputError(f"The ids in logit_bias must be from 0 to {vocab - 1:,}.")
        if not 0 <= steering.min_p <= 1:
            raise InputError("min_p is from 0 to 1.")
    if not 0 <= (sampling.logprobs or 0) <= vocab:
        raise InputError(f"logprobs must be from 0 to {vocab:,}.")
    for name, value, most in (
        ("temperature", sampling.temperature, engine.max_temperature),
        ("logprobs", sampling.logprobs or 0, engine.max_logprobs),
    ):
        if value > most:
            raise InputError(f"With the {engine.title} engine, {name} is at most {most}.")
