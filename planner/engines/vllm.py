"""What vLLM can run. These rules were read from its source."""

from dataclasses import replace
from typing import Any

import numpy as np

from mixfleet.hardware_profiles.fleet import CardType, Fleet
from mixfleet.planner.engines.batching import BatchingRule
from mixfleet.planner.engines.capabilities import EngineCapabilities, TransferEnd
from mixfleet.planner.models.architecture import (
    Architecture,
    LatentAttention,
    LinearAttention,
    Model,
)
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.models.sharding import divides_evenly
from mixfleet.planner.plan.placement import MTP, NGRAM, Formats, Replica, Speculation
from mixfleet.planner.plan.schema import Plan

_LEAST_CAPABILITY = 7.5


class VllmCapabilities(EngineCapabilities):
    title = "vLLM"
    kv_transfer_library = "NIXL"
    hop_tensors = 2  # a layer's output, and the residual that the next layer adds it to
    runs_mtp_head = True
    max_temperature = 2
    max_logprobs = 20
    batching_rule = BatchingRule(
        microbatch_per_stage=True,
        even_decodes=False,
        async_scheduling=True,
        keeps_spare_pages=False,
        adapts_drafts=False,
        pulls_kv=True,
    )

    def batching_rule_of(self, replica: Replica, fleet: Fleet, model: Architecture) -> BatchingRule:
        on_cpu = fleet.cards[replica.ranks[0].id].type.device == "cpu"
        return replace(self.batching_rule, async_scheduling=not on_cpu)

    def input_slots(
        self, max_batch_tokens: Any, max_sequences: Any, speculation: Speculation | None
    ) -> Any:
        """The least `--max-num-batched-tokens` that never cuts a step short of its limit."""
        slots, least = max_batch_tokens, max_sequences
        if speculation:
            least = np.maximum(least, speculation.tokens + 1)
        if speculation and speculation.uses_draft_model:  # it reads one more token of each request
            slots = slots + np.minimum(max_sequences, max_batch_tokens)
        return np.maximum(slots, least)

    def attention_backend(
        self, model: Architecture, formats: Formats, card: CardType
    ) -> str | None:
        capability = card.compute_capability
        if card.platform != "cuda" or not capability:
            return card.platform
        if model.has(LatentAttention):
            if int(capability) != 9:
                return "TRITON_MLA"
            return "FLASHMLA" if formats.kv == "fp8" else "FLASH_ATTN_MLA"
        if capability < 8 or formats.dtype == "fp32" or formats.kv in ("int8", "int4"):
            return "TRITON_ATTN"
        if int(capability) == 10 or (formats.kv == "fp8" and int(capability) != 9):
            return "FLASHINFER"
        return "FLASH_ATTN"

    def card_refusal(self, card: CardType) -> str | None:
        if card.device not in ("cuda", "cpu"):
            return f"mixfleet starts vLLM only on CUDA, ROCm and CPU cards, not on {card.name}"
        if card.mig:
            return f"mixfleet cannot point vLLM at a MIG slice of {card.name}"
        if card.compute_capability and card.compute_capability < _LEAST_CAPABILITY:
            return (
                f"vLLM needs compute capability {_LEAST_CAPABILITY}, "
                f"and {card.name} has {card.compute_capability}"
            )
        return None

    def weights_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        weights = formats.weights
        if weights in (*FLOAT_FORMATS, model.quantization):
            return None
        if weights != "fp8":
            return f"vLLM holds weights in {weights} only from a checkpoint that is stored so"
        if card.device == "cpu":
            return f"vLLM cannot quantize weights to fp8 on {card.name}"
        return None

    def kv_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        kv = formats.kv
        if kv == formats.dtype:
            return None
        if kv in FLOAT_FORMATS:
            return f"vLLM cannot hold KV in {kv} while it computes in {formats.dtype}"
        if card.device == "cpu":
            return "mixfleet gives vLLM no quantized KV on a CPU"
        if kv != "fp8" and model.has(LatentAttention):
            return f"vLLM cannot hold a latent cache in {kv}"
        return None

    def speculation_refusal(self, model: Architecture, draft: str) -> str | None:
        if model.family.startswith("qwen4_exp") and draft not in (NGRAM, MTP):
            return f"vLLM drafts for the {model.family} family only with ngram or mtp"
        return super().speculation_refusal(model, draft)

    def draft_refusal(self, draft: Model, tp: int) -> str | None:
        if divides_evenly(draft.architecture, tp):
            return None
        return f"vLLM shards the draft model too, and {draft.source} cannot be cut in {tp}"

    def layout_refusal(self, plan: Plan, replica: Replica) -> str | None:
        cards = plan.fleet.cards
        kinds = {
            (len(stage.cards), stage.dtype, stage.weights, stage.kv, cards[rank.id].type.platform)
            for stage in replica.stages
            for rank in stage.cards
        }
        if len(kinds) == 1:
            return None
        return "vLLM needs one TP degree, device and format for all stages"

    def kv_transfer_refusal(
        self, model: Architecture, source: TransferEnd, target: TransferEnd
    ) -> str | None:
        """The rules of vLLM's NIXL connector."""
        sender, receiver = source.formats, target.formats
        sending, receiving = source.tp, target.tp
        stateful = model.has(LinearAttention)
        if (sender.dtype, sender.kv) != (receiver.dtype, receiver.kv):
            return "vLLM needs the same activation and KV formats at both ends"
        if target.stages > 1:
            return "vLLM cannot receive KV in a pipeline"
        if source.stages > 1 and stateful:
            return "vLLM cannot send the state of linear attention from a pipeline"
        backends = {
            str(self.attention_backend(model, end.formats, card))
            for end in (source, target)
            for card in end.cards
        }
        if len(backends) > 1:
            names = " and ".join(sorted(backends))
            return f"NIXL needs one attention back end on every card, and these take {names}"
        replicated = sending > max(receiving, model.kv_heads)
        if max(sending, receiving) % min(sending, receiving) or (
            replicated and not stateful and not model.has(LatentAttention)
        ):
            return f"vLLM cannot move this model's KV from TP{sending} to TP{receiving}"
        return None
