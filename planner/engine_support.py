"""What each engine can run. Each rule gives its reason as a clause, or None.

Anything can be planned. These rules decide what `serve` leaves to the solver, and which plans
`serve` and `export` refuse. Those for vLLM were read from its source.
"""

from collections.abc import Iterator
from typing import Literal

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.models.architecture import (
    Architecture,
    LatentAttention,
    LinearAttention,
    Model,
)
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.models.sharding import divides_evenly
from mixfleet.planner.models.support import native_refusal
from mixfleet.planner.plan.placement import Formats, Replica
from mixfleet.planner.plan.schema import Plan

_LEAST_VLLM_CAPABILITY = 7.5


def server_of(engine: EngineProfile) -> Literal["native", "vllm"] | None:
    """None for a profile that only predicts."""
    return None if engine.server == "none" else engine.server


def serving_refusal(plan: Plan) -> str | None:
    """Why the plan's own engine could not run it, whoever started that."""
    return next(filter(None, _plan_refusals(plan)), None)


def model_refusal(engine: EngineProfile, model: Model, draft: Model | None) -> str | None:
    if not (server := server_of(engine)):
        return (
            f"the profile {engine.name} is for predictions only, as its 'server' is none. "
            "Give --engine native or vllm"
        )
    if draft and draft.architecture.vocab != model.architecture.vocab:
        return f"the draft model {draft.source} has another vocabulary"
    if server == "vllm":
        return None
    if reason := native_refusal(model.architecture):
        return f"{reason}. Give --engine vllm"
    if draft and (reason := native_refusal(draft.architecture)):
        return f"for the draft model, {reason}"
    return None


def card_refusal(engine: EngineProfile, card: CardType) -> str | None:
    if server_of(engine) != "vllm":
        return None
    if card.device not in ("cuda", "cpu"):
        return f"mixfleet starts vLLM only on CUDA, ROCm and CPU cards, not on {card.name}"
    if card.mig:
        return f"mixfleet cannot point vLLM at a MIG slice of {card.name}"
    if (capability := card.compute_capability or _LEAST_VLLM_CAPABILITY) < _LEAST_VLLM_CAPABILITY:
        return (
            f"vLLM needs compute capability {_LEAST_VLLM_CAPABILITY}, "
            f"and {card.name} has {capability}"
        )
    return None


def weights_refusal(
    engine: EngineProfile, model: Architecture, formats: Formats, card: CardType
) -> str | None:
    weights = formats.weights
    if server_of(engine) == "native" or weights in (*FLOAT_FORMATS, model.quantization):
        return None
    if weights != "fp8":
        return f"vLLM holds weights in {weights} only from a checkpoint that is stored so"
    if card.device == "cpu":
        return f"vLLM cannot quantize weights to fp8 on {card.name}"
    return None


def kv_refusal(
    engine: EngineProfile, model: Architecture, formats: Formats, card: CardType
) -> str | None:
    kv = formats.kv
    if server_of(engine) == "native":
        return "the native engine's smallest KV format is 8 bits" if kv == "int4" else None
    if kv == formats.dtype:
        return None
    if kv in FLOAT_FORMATS:
        return f"vLLM cannot hold KV in {kv} while it computes in {formats.dtype}"
    if card.device == "cpu":
        return "mixfleet gives vLLM no quantized KV on a CPU"
    if kv != "fp8" and model.has(LatentAttention):
        return f"vLLM cannot hold a latent cache in {kv}"
    return None


def draft_refusal(engine: EngineProfile, draft: Model, degree: int) -> str | None:
    if server_of(engine) == "vllm" and not divides_evenly(draft.architecture, degree):
        return f"vLLM shards the draft model too, and {draft.source} cannot be cut in {degree}"
    return None


def _plan_refusals(plan: Plan) -> Iterator[str | None]:
    drafting = any(replica.uses_draft_model for replica in plan.replicas)
    if drafting and not plan.draft_model:
        yield "it speculates with a model that it does not describe"
    yield model_refusal(plan.engine, plan.model, plan.draft_model if drafting else None)
    by_name = {replica.name: replica for replica in plan.replicas}
    for replica in plan.replicas:
        reasons = filter(None, _replica_refusals(plan, replica))
        yield from (f"in replica {replica.name}, {each}" for each in reasons)
    if server_of(plan.engine) == "vllm":
        for source in plan.replicas:
            for target in source.hands_off_to:
                if reason := _nixl_refusal(plan.model.architecture, source, by_name[target]):
                    yield (
                        f"{source.name} hands off to {target}, but vLLM {reason}. "
                        "Plan with --disaggregate never"
                    )


def _replica_refusals(plan: Plan, replica: Replica) -> Iterator[str | None]:
    engine, model, first = plan.engine, plan.model.architecture, replica.stages[0]
    kinds = set()
    for stage in replica.stages:
        for card in (plan.fleet.cards[rank.id].type for rank in stage.cards):
            yield card_refusal(engine, card)
            yield weights_refusal(engine, model, stage, card)
            yield kv_refusal(engine, model, stage, card)
            kinds.add((len(stage.cards), stage.dtype, stage.weights, stage.kv, card.platform))
    if server_of(engine) == "vllm" and (
        len(kinds) > 1 or not divides_evenly(model, len(first.cards))
    ):
        yield "vLLM needs equal shards, and one TP degree, device and format for all stages"
    if plan.draft_model and replica.uses_draft_model:
        yield draft_refusal(engine, plan.draft_model, len(first.cards))


def _nixl_refusal(model: Architecture, source: Replica, target: Replica) -> str | None:
    sender, receiver = source.stages[0], target.stages[0]
    sending, receiving = len(sender.cards), len(receiver.cards)
    stateful = model.has(LinearAttention)
    if (sender.dtype, sender.kv) != (receiver.dtype, receiver.kv):
        return "needs the same activation and KV formats at both ends"
    if len(target.stages) > 1:
        return "cannot receive KV in a pipeline"
    if len(source.stages) > 1 and stateful:
        return "cannot send the state of linear attention from a pipeline"
    replicated = sending > max(receiving, model.kv_heads)
    if max(sending, receiving) % min(sending, receiving) or (
        replicated and not stateful and not model.has(LatentAttention)
    ):
        return f"cannot move this model's KV from TP{sending} to TP{receiving}"
    return None
