"""The speed and memory of one uniform TP x PP replica, with no fleet file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mixfleet.common.errors import InputError
from mixfleet.common.units import format_bandwidth
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import EngineProfile, accuracy_notes, load_engine
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.estimate.closed_form import Mode, timing
from mixfleet.planner.estimate.options import EstimateOptions, ResolvedEstimate, resolve
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import length


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The predicted figures of one replica. The three speeds are None where memory is short."""

    fits: bool  # in memory, with one request of `max_context`, and within the model's context
    reason: str | None  # why it does not
    ttft_ms: float | None  # the mean, with queueing; of a static batch, its whole prefill
    itl_ms: float | None  # the mean, with stalls for other requests' prompts
    output_tokens_per_s: float | None  # of the whole replica, prefill time included
    kv_tokens: int
    weights_bytes_per_rank: tuple[int, ...]  # one for each stage
    layers_per_stage: tuple[int, ...]
    tp: int
    mode: Mode
    requests: int  # in the batch or the queue, or the number of clients
    running: int  # of those, at once
    kv_limited: bool  # the pool holds fewer requests than are offered
    max_context: int
    model: str
    card: str
    engine: str
    weights: str
    kv: str
    notes: tuple[str, ...]


def estimate(
    *,
    model: str | Path | Model,
    card: str | CardType,
    engine: str | Path | EngineProfile = "native",
    power_limit: float | None = None,
    **flags: Any,
) -> Estimate:
    """Predict one replica of `tp` x `pp` like cards, spread evenly over `hosts`.

    The keywords are the flags of `mixfleet estimate`, which `EstimateOptions` lists.
    """
    engine = engine if isinstance(engine, EngineProfile) else load_engine(engine)
    model = model if isinstance(model, Model) else load_model(str(model))
    card = card_type(card) if isinstance(card, str) else card
    if power_limit is not None:
        if not 1 <= power_limit < 10_000:
            raise InputError(f"power-limit must be from 1 to 9,999 watts, not {power_limit}.")
        card = replace(card, power_limit_w=power_limit)
    options = EstimateOptions(model=model, card=card, **flags)
    resolved = resolve(options, engine)
    replica, load = resolved.replica, resolved.load
    speed = timing(replica, engine, options.mode, load) if load else None
    reason = _misfit(options, resolved)
    return Estimate(
        fits=reason is None,
        reason=reason,
        ttft_ms=1e3 * float(speed.ttft_s) if speed else None,
        itl_ms=1e3 * float(speed.itl_s) if speed else None,
        output_tokens_per_s=float(speed.output_tokens_per_s) if speed else None,
        kv_tokens=resolved.capacity.kv_tokens,
        weights_bytes_per_rank=resolved.capacity.weights_bytes,
        layers_per_stage=tuple(map(length, replica.layers(engine))),
        tp=options.tp,
        mode=options.mode,
        requests=load.requests if load else 0,
        running=load.running if load else 0,
        kv_limited=resolved.kv_limited,
        max_context=resolved.max_context,
        model=options.model.source,
        card=replica.card.name,
        engine=engine.name,
        weights=replica.formats.weights,
        kv=replica.formats.kv,
        notes=(*_caveats(options, resolved, engine), *accuracy_notes(engine, [replica.card])),
    )


def _misfit(options: EstimateOptions, resolved: ResolvedEstimate) -> str | None:
    request_tokens = options.input_tokens + options.output_tokens
    longest, limit = (
        max(request_tokens, resolved.max_context),
        options.model.architecture.max_context,
    )
    if not resolved.load:
        return f"no room for a request of {longest:,} tokens"
    if longest > limit:
        return f"a request of {longest:,} tokens is longer than the model's context of {limit:,}"
    if request_tokens > resolved.max_context:
        return f"a request of {longest:,} tokens is longer than --max-context"
    return None


def _caveats(
    options: EstimateOptions, resolved: ResolvedEstimate, engine: EngineProfile
) -> Iterator[str]:
    replica, model = resolved.replica, options.model.architecture
    capabilities = capabilities_of(engine)
    if refusal := (
        capabilities.architecture_refusal(model)
        or capabilities.formats_refusal(model, replica.formats, replica.card)
        or (replica.pp > 1 and capabilities.pipeline_refusal(model))
    ):
        yield f"This cannot be served: {refusal}."
    if replica.hosts > 1:
        in_a_stage = replica.stage_link.kind == "network"
        crossing = "Every all-reduce crosses" if in_a_stage else "Stages cross"
        bandwidth = format_bandwidth(replica.network.bandwidth_bytes_s, bits=True)
        yield f"{crossing} a network of {bandwidth}."
