"""Compares a plan with the unquantized model, and gives the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mixfleet.common.errors import InputError
from mixfleet.executor.tools.validate.metrics import (
    Acceptance,
    Compared,
    Quality,
    compare,
    model_acceptance,
    mtp_acceptance,
    ngram_acceptance,
    replayed_logprobs,
    served_agreement,
    served_logprobs,
    summarize,
)
from mixfleet.executor.tools.validate.reference import TransformersReplay, transformers_class
from mixfleet.executor.tools.validate.replay import LayerLayout, LayerwiseReplay, Replay, layouts_of
from mixfleet.executor.tools.validate.sample import Example, SampleRun, require_companion, tracked
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.sharding import max_ranks, split_stage
from mixfleet.planner.plan.placement import Formats, Replica
from mixfleet.planner.workload.prompts import Prompt


@dataclass(frozen=True)
class Thresholds:
    """The limits past which a validation fails."""

    min_agreement: float
    max_kl: float
    max_perplexity_rise: float


@dataclass(frozen=True)
class ReplicaCheck:
    """Replicas that compute alike: the same types of card, with the same shards and formats."""

    replicas: tuple[str, ...]
    weights: tuple[str, ...]  # the formats among its stages
    kv: tuple[str, ...]
    quality: Quality


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The result of `validate`. It has passed if there are no `failures`."""

    model: str
    reference: str
    prompts: int
    answer_tokens: int
    served_agreement: float
    kinds: tuple[ReplicaCheck, ...]
    drafts: tuple[Acceptance, ...]
    thresholds: Thresholds
    failures: tuple[str, ...]
    notes: tuple[str, ...]


def validate(
    run: SampleRun,
    prompts: Sequence[Prompt],
    thresholds: Thresholds,
    *,
    answer_tokens: int,
    reference: Model | None = None,
    draft: Model | None = None,
) -> Validation:
    """Answer the prompts, compare each kind of replica with the reference, and measure drafts."""
    plan = run.plan
    if reference is None and (published := plan.model.architecture.quantization):
        raise InputError(
            f"{plan.model.source} is published in {published}. "
            "Name the model that it was made from with --reference."
        )
    reference, draft = reference or plan.model, draft or plan.draft_model
    for purpose, model in {"reference": reference, "draft model": draft}.items():
        if model:
            require_companion(plan, model, purpose)
            if native_refusal(model.architecture):
                transformers_class(model, purpose)
            run.fetch(model)  # so that missing weights are refused before the long part
    examples, notes = run.encode(prompts)
    if published := reference.architecture.quantization:
        notes.append(f"The reference is itself in {published}, and that loss is not measured.")

    groups = _group(plan.replicas)
    tested = [max(alike, key=lambda replica: replica.limits.max_context) for alike in groups]
    examples = run.answer(examples, answer_tokens, tested if run.served_scores else ())
    notes += _method_notes(run, reference)
    expected = _replay_reference(run, reference, examples)
    kinds, fullest = [], list[Compared]()
    for alike, replica in zip(groups, tested, strict=True):
        if not (compared := _compare(run, replica, examples, expected)):
            notes.append(f"No text fits the context of {replica.name}, which is not measured.")
            continue
        fullest = max(fullest, compared, key=len)
        kinds.append(
            ReplicaCheck(
                tuple(replica.name for replica in alike),
                tuple(dict.fromkeys(stage.weights for stage in alike[0].stages)),
                tuple(dict.fromkeys(stage.kv for stage in alike[0].stages)),
                summarize(compared, run.tokenizer),
            )
        )
    served = served_agreement(fullest)
    drafts = [ngram_acceptance(plan, examples)]
    heads = reference.architecture.mtp_modules, plan.model.architecture.mtp_modules
    if heads == (1, 1) and isinstance(expected, LayerwiseReplay):
        drafts.append(mtp_acceptance(plan, examples, expected))
    if draft:
        drafts.append(model_acceptance(run, examples, draft))
    return Validation(
        model=plan.model.source,
        reference=reference.source,
        prompts=len(examples),
        answer_tokens=sum(len(example.answer) for example in examples),
        served_agreement=served,
        kinds=tuple(kinds),
        drafts=tuple(drafts),
        thresholds=thresholds,
        failures=tuple(_failures(kinds, served, thresholds)),
        notes=tuple(notes),
    )


def _method_notes(run: SampleRun, reference: Model) -> Iterator[str]:
    if run.served_scores:
        yield (
            f"The replicas' figures come from {run.plan.engine.name}'s own servers. They report "
            "only the likeliest tokens, so the KL divergence leaves out differences among the rest."
        )
    if native_refusal(reference.architecture):
        yield f"The reference ran in transformers, in {reference.architecture.dtype}."


def _replay_reference(run: SampleRun, reference: Model, examples: Sequence[Example]) -> Replay:
    """Run the reference on the roomiest stage's cards: weights as published, sums in float32."""
    if native_refusal(model := reference.architecture):
        return TransformersReplay(reference, run.fetch(reference), examples)
    stages = (stage for replica in run.plan.replicas for stage in replica.stages)
    stage = max(stages, key=lambda each: sum(rank.memory.usable_bytes for rank in each.cards))
    cards = stage.cards[: max_ranks(model)]
    shards = split_stage(model, [rank.memory.usable_bytes for rank in cards])
    layout = LayerLayout(
        Formats(dtype="fp32", weights=model.quantization or model.dtype, kv="fp32"),
        tuple(zip(shards, (run.devices[rank.id] for rank in cards), strict=True)),
    )
    layouts = [layout] * len(model.layers)
    return LayerwiseReplay(model, run.fetch(reference), layouts, examples, "Running the reference")


def _group(replicas: Sequence[Replica]) -> list[list[Replica]]:
    groups: dict[object, list[Replica]] = {}
    for replica in replicas:
        stages = tuple(replace(stage, cards=()) for stage in replica.stages)
        ranks = tuple((r.type, r.heads, r.kv_heads, r.mlp, r.vocab) for r in replica.ranks)
        groups.setdefault((stages, ranks), []).append(replica)
    return list(groups.values())


def _compare(
    run: SampleRun, replica: Replica, examples: Sequence[Example], expected: Replay
) -> list[Compared]:
    if run.served_scores:
        return [
            compare(example, served_logprobs(example, expected.logits(index), scores))
            for index, example in tracked(list(enumerate(examples)), "Comparing")
            if (scores := example.scores.get(replica.name))
        ]
    model, layouts = run.plan.model, layouts_of(replica, run.devices)
    found = LayerwiseReplay(
        model.architecture, run.fetch(model), layouts, examples, f"Running {replica.name}"
    )
    return [
        compare(example, replayed_logprobs(expected.logits(index), found.logits(index)))
        for index, example in tracked(list(enumerate(examples)), "Comparing")
    ]


def _failures(kinds: Sequence[ReplicaCheck], served: float, limits: Thresholds) -> Iterator[str]:
    too_few = f"below --min-agreement {limits.min_agreement:g}"
    if served < limits.min_agreement:
        yield f"{served:.1%} of the served tokens are the reference's choice, {too_few}."
    for kind in kinds:
        name, quality = kind.replicas[0], kind.quality
        if quality.top1_agreement < limits.min_agreement:
            yield f"{name}: top-1 agreement is {quality.top1_agreement:.1%}, {too_few}."
        if quality.kl > limits.max_kl:
            yield f"{name}: KL divergence is {quality.kl:.3g}, above --max-kl {limits.max_kl:g}."
        if quality.perplexity_change > limits.max_perplexity_rise:
            yield (
                f"{name}: perplexity rises by {quality.perplexity_change:.1%}, "
                f"above --max-perplexity-rise {limits.max_perplexity_rise:g}."
            )
