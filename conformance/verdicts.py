"""Puts one replica before our capability table and before vLLM, and compares what they say."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pytest
from vllm_plans import pin, vllm_plan

from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.plan.placement import MTP, NGRAM, Speculation
from mixfleet.planner.plan.schema import Plan

# Words of each of our refusals, and what vLLM must say then. A missing stub would look like any
# other refusal. Where several of our rules apply, vLLM may find another one first.
REFUSALS = {
    "bitsandbytes checkpoints": "Unknown quantization method: bitsandbytes",
    "fbgemm_fp8 checkpoints": "is deprecated.*fbgemm_fp8",
    "act-order": "activation ordering .* no longer supported",
    "asymmetric": "Unsupported quantization config: bits=., sym=False",
    "sparse attention needs": "No valid attention backend.*use_sparse=True"
    "|_DSV4: compute capability not supported",
    "latent attention needs": "FA2 is only supported on devices with compute capability >= 8",
    "family in fp16": "does not support float16",
    "checkpoints in fp16": "float16 is not supported for quantization|Minimum capability: 80",
    "MXFP4 and MXFP8 needs": "Minimum capability: 80",
    "ModelOpt FP8 needs": "modelopt is not supported for the current GPU",
    "KV only in fp8": "only supports fp8|planned in .*, and vLLM holds fp8"
    "|No valid attention backend.*float16",
    "latent cache in|KV of sparse attention": "No valid attention backend.*cache_dtype=(int|fp8)",
    "unlike widths": "Diff-KV|does not support .* kv-cache",
    "whose fp8 KV needs": "FP8 KV cache is not supported by the Triton",
    "attention heads do not": "must be divisible by tensor parallel size",
    "do(es)? not divide": "(not|be) divisible|not aligned|not divide|^AssertionError $",
    "does not copy": "ZeroDivisionError",
    "experts in every stage": "No Glm4MoE layer found|^AssertionError $",
    "with its vision tower": "deepstack_visual_indexes",
    "unlike head sizes": "NIXL cannot split into",
    "share a KV cache": "[Ss]har(ed|ing).*(pipeline|PP)|not a valid Attention layer",
    "only with ngram or mtp": "[Ss]peculative",
    "both ends|one attention back end": "hash mismatch|has no counterpart here",
    "receive KV in a pipeline": "pipeline_parallel_size > 1 only for kv_producer",
    "from a pipeline": "pipeline_parallel_size > 1 with|does not support PP",
    "cannot move this model's KV": "not divisible|heterogeneous physical_blocks|^AssertionError $",
}
# Our refusals of what vLLM builds all the same. It would fail on the real weights, or in C++.
UNSEEN = "awq gemv checkpoints|no int8 matrix kernel"
# What stops the reference, and not vLLM.
UNJUDGED = (
    "Can't load image processor|requires the Torchvision library"  # files that a config lacks
    "|Transformers does not recognize|Validation error for field|Config' object has no attribute"
    "|Install a FlashInfer build|Humming is not installed"  # libraries that are mocked or missing
    "|num_valid_pages"  # the signature of a mocked FlashInfer function
    "|'Mock' object cannot be interpreted"  # a fused all-reduce that asks where its ranks are
)


def laid_out(model: Model, card: str, *replicas: dict) -> Plan:
    """A plan on cards with room for anything. A replica is a dict of `_pin`'s settings."""
    pins = [_pin(model, f"h{index}", **each) for index, each in enumerate(replicas)]
    big = {"type": card, "memory": "4000 GiB"}
    hosts = {
        f"h{index}": [big] * sum(len(cards) for cards, _ in each["stages"])
        for index, each in enumerate(pins)
    }
    return vllm_plan(model.source, hosts, *pins)


def _pin(model: Model, host: str, tp=1, cut=None, draft=None, **settings) -> dict:
    """`cut` is the layer at which a second stage begins."""
    own, layers = model.architecture, len(model.architecture.layers)
    stages = [
        (",".join(f"{host}/{index * tp + rank}" for rank in range(tp)), count)
        for index, count in enumerate([cut, layers - cut] if cut else [layers])
    ]
    formats = {"weights": own.quantization, "kv": own.kv_format}
    given = {name: value for name, value in settings.items() if value}
    speculation = Speculation(draft, tokens=2, acceptance=0.7) if draft else None
    return pin(*stages, **formats | given, speculation=speculation)


def drafting_with(plan: Plan, draft: Model) -> Plan:
    assert all(each.speculation.draft not in (MTP, NGRAM) for each in plan.replicas)
    return replace(plan, draft_model=draft)


@contextmanager
def judged(plan: Plan, record_property, unseen: str = UNSEEN) -> Iterator[None]:
    """Run vLLM in the block. It must fail where our table refuses the plan, and only there."""
    engine = capabilities_of(plan.engine)
    ours = " / ".join(dict.fromkeys(engine.plan_refusals(plan)))
    try:
        yield
    except Exception as error:
        theirs = f"{type(error).__name__} {' '.join(str(error).split())}"
        if re.search(UNJUDGED, theirs):
            pytest.skip(theirs[:200])
        expected = [said for words, said in REFUSALS.items() if re.search(words, ours)]
        if not any(re.search(said, theirs) for said in expected):
            raise AssertionError(f"vLLM: {theirs[:400]}; we: {ours or 'no refusal'}") from error
        record_property("verdict", "refused by both")
    else:
        assert not ours or re.search(unseen, ours), f"vLLM starts; we: {ours}"
        record_property("verdict", "refused only by us" if ours else "started")
