"""Refusals that come before any work: of a plan, of a card that is too full, of a request."""

from mixfleet.common.errors import InputError
from mixfleet.executor.types import Generation
from mixfleet.planner.engines.capabilities import EngineCapabilities
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.schema import Plan


def require_runnable(plan: Plan, server: str = "native") -> None:
    reason = capabilities_of(plan.engine).plan_refusal(plan)
    if plan.engine.server not in (server, "none"):
        reason = f"it is for the {plan.engine.name} engine, and this takes a plan for {server}"
    if reason:
        raise InputError(f"This plan cannot be served: {reason}.")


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
    if logits_options := sampling.logits_options:
        if not all(0 <= token < vocab for token, _ in logits_options.logit_bias):
            raise InputError(f"The ids in logit_bias must be from 0 to {vocab - 1:,}.")
        if not 0 <= logits_options.min_p <= 1:
            raise InputError("min_p is from 0 to 1.")
    if not 0 <= (sampling.logprobs or 0) <= vocab:
        raise InputError(f"logprobs must be from 0 to {vocab:,}.")
    for name, value, most in (
        ("temperature", sampling.temperature, engine.max_temperature),
        ("logprobs", sampling.logprobs or 0, engine.max_logprobs),
    ):
        if value > most:
            raise InputError(f"With the {engine.title} engine, {name} is at most {most}.")
