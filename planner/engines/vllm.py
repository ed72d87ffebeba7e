"""What vLLM can run.

`make conformance` holds these rules to vLLM's own code, for NVIDIA's cards. Those for other makers'
cards were only read from its source.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from mixfleet.hardware_profiles.fleet import CardType, Fleet
from mixfleet.planner.engines import vllm_kernels as kernels
from mixfleet.planner.engines.batching import BatchingRule
from mixfleet.planner.engines.capabilities import EngineCapabilities, TransferEnd
from mixfleet.planner.models.architecture import (
    Architecture,
    CompressedAttention,
    Experts,
    GroupedAttention,
    LatentAttention,
    LinearAttention,
    Model,
)
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.plan.placement import MTP, NGRAM, Formats, Replica, Speculation
from mixfleet.planner.plan.schema import Plan

MISSING_FAMILIES = ("qwen4_text", "qwen4_moe_text")
_PACKINGS = (
    *("fp8", "mxfp4", "mxfp8", "modelopt", "modelopt mixed"),
    *("compressed-tensors", "compressed-tensors transformed"),
    *("awq gemm", "gptq v1", "auto-round gptq", "auto-round awq"),
)
_UNSTABLE_IN_FP16 = ("gemma2", "gemma3_text", "glm4")
_EXPERTS_IN_EVERY_STAGE = ("glm4_moe", "glm4_moe_lite", "nemotron_h", "step3p5")
_DEEPSTACK_LAYERS = {"qwen3_vl": 3, "qwen3_vl_moe": 3}  # to which the vision tower adds features
_ACT_ORDER = "vLLM does not load checkpoints that were quantized in act-order (desc_act)"
_LEAST_CAPABILITY = 7.5


class VllmCapabilities(EngineCapabilities):
    title = "vLLM"
    kv_transfer_library = "NIXL"
    hop_tensors = 2  # a layer's output, and the residual that the next layer adds it to
    runs_mtp_head = True
    max_temperature = 2
    max_logprobs = 20
    # `OffloadingConnector` gives each rank an equal part, and counts blocks by the first rank's.
    first_stage_sizes_host_tier = True
    batching_rule = BatchingRule(
        microbatch_per_stage=True,
        even_decodes=False,
        async_scheduling=True,
        keeps_spare_pages=False,
        adapts_drafts=False,
        pulls_kv=True,
        weighs_loads=False,
    )

    def batching_rule_of(self, replica: Replica, fleet: Fleet) -> BatchingRule:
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
        self, model: Architecture, formats: Formats, card: CardType, tp: int = 1
    ) -> str | None:
        """On other makers' cards, the platform's name stands for it."""
        if capability := _cuda_capability(card):
            return kernels.attention_backend(model, formats, capability, tp)
        return card.platform

    def has_narrow_kernel(self, card: CardType, arithmetic: str, *, block_scaled: bool) -> bool:
        if capability := _cuda_capability(card):
            return kernels.has_narrow_kernel(arithmetic, capability, block_scaled=block_scaled)
        return True

    def architecture_refusal(self, model: Architecture) -> str | None:
        if model.family in MISSING_FAMILIES:
            return f"vLLM does not have the {model.family} family"
        if not model.quantization:
            return None
        if model.packing not in _PACKINGS:
            return f"vLLM does not load {model.packing} checkpoints"
        if any(scheme.shuffled and scheme.group for scheme in model.schemes):
            return _ACT_ORDER
        if model.packing == "gptq v1" and not all(scheme.symmetric for scheme in model.schemes):
            return "vLLM does not load GPTQ checkpoints that are asymmetric (sym: false)"
        return None

    def model_refusal(self, model: Model, draft: Model | None) -> str | None:
        if reason := super().model_refusal(model, draft):
            return reason
        if draft and (reason := self.architecture_refusal(draft.architecture)):
            return f"for the draft model, {reason}"
        quantization = model.config.get("quantization_config") or {}
        if quantization.get("desc_act") and model.architecture.quantization_group > 1:
            return _ACT_ORDER  # even with static groups, which leave the columns in order
        return self.architecture_refusal(model.architecture)

    def card_refusal(self, card: CardType) -> str | None:
        if card.device not in ("cuda", "xpu", "cpu"):
            return f"mixfleet starts vLLM only on CUDA, ROCm, XPU and CPU cards, not on {card.name}"
        if card.mig:
            return f"mixfleet cannot point vLLM at a MIG slice of {card.name}"
        return _too_old(card, _LEAST_CAPABILITY, "vLLM")

    def attention_refusal(self, model: Architecture, card: CardType) -> str | None:
        if kernels.has_sparse_mla(model):
            return _too_old(card, kernels.HOPPER, "vLLM's sparse attention")
        if model.has(LatentAttention):  # only FlashAttention prefills it
            return _too_old(card, kernels.AMPERE, "vLLM's latent attention")
        return None

    def dtype_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        if formats.dtype != "fp16":
            return None
        sparse_qwen = model.family.startswith("qwen4_exp") and _has_indexer(model)
        if model.family in _UNSTABLE_IN_FP16 or sparse_qwen:
            reason = f"vLLM does not run the {model.family} family in fp16"
        elif _is_microscaled(model):
            reason = "vLLM does not run MXFP4 and MXFP8 checkpoints in fp16"
        else:
            return None
        return reason if card.bf16_flops else f"{reason}, and {card.name} has no bf16"

    def weights_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        weights = formats.weights
        if weights in (*FLOAT_FORMATS, model.quantization):
            return _checkpoint_refusal(model, card)
        if weights != "fp8":
            return f"vLLM holds weights in {weights} only from a checkpoint that is stored so"
        if card.device == "cpu":
            return f"vLLM cannot quantize weights to fp8 on {card.name}"
        return None

    def kv_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        kv = formats.kv
        if kv != "fp8" and model.has(CompressedAttention):
            return f"vLLM holds the {model.family} family's KV only in fp8"
        backend = self.attention_backend(model, formats, card) or ""
        if backend.endswith("SPARSE_SM120") and (kv, formats.dtype) != ("fp8", "bf16"):
            return f"on {card.name} vLLM holds sparse attention's KV only in fp8, beside bf16"
        large_blocks = model.family.startswith("minimax") and _has_indexer(model)
        if (
            large_blocks
            and backend == "FLASHINFER"
            and int(_cuda_capability(card) or 0) != kernels.BLACKWELL
        ):
            return f"on {card.name}, FlashInfer lacks this model's block size for fp8 KV"
        if kv == formats.dtype:
            return None
        if kv in FLOAT_FORMATS:
            return f"vLLM cannot hold KV in {kv} while it computes in {formats.dtype}"
        if card.device == "cpu":
            return "mixfleet gives vLLM no quantized KV on a CPU"
        if kv != "fp8" and model.has(LatentAttention):
            return f"vLLM cannot hold a latent cache in {kv}"
        if kv != "fp8" and _has_indexer(model):
            return f"vLLM cannot hold the KV of sparse attention in {kv}"
        if backend == "FLASH_ATTN_DIFFKV":
            return "vLLM's FlashAttention cannot quantize keys and values of unlike widths"
        if backend == "TRITON_ATTN_DIFFKV" and kv != "fp8":
            return "vLLM quantizes keys and values of unlike widths only to fp8"
        if backend == "FLASHMLA_SPARSE" and formats.dtype != "bf16":
            return "vLLM holds the KV of sparse attention in fp8 only while it computes in bf16"
        if kv == "fp8" and backend.startswith("TRITON"):
            subject = "this model gets vLLM's Triton attention, whose fp8 KV"
            return _too_old(card, kernels.ADA, subject)
        return None

    def tp_refusal(self, model: Architecture, degree: int) -> str | None:
        if model.family == "gpt_oss" and degree > model.kv_heads:
            return f"vLLM does not copy this family's {model.kv_heads} KV heads to {degree} cards"
        return super().tp_refusal(model, degree)

    def cut_refusal(self, model: Architecture, layer: int) -> str | None:
        if model.family in _EXPERTS_IN_EVERY_STAGE:
            routed = [isinstance(each.mlp, Experts) for each in model.layers]
            # A stage that ends in experts has some, wherever it begins.
            if any(routed) and not (routed[layer - 1] and any(routed[layer:])):
                return "vLLM needs experts in every stage, so stages are cut just after them"
        if layer < (least := _DEEPSTACK_LAYERS.get(model.wrapper or "", 0)):
            return f"vLLM keeps this model's first {least} layers with its vision tower"
        if layer > _first_shared_kv(model):
            return "vLLM keeps layers that share a KV cache in one stage"
        return None

    def stage_refusal(self, cards: Collection[CardType]) -> str | None:
        capabilities = {_cuda_capability(card) or 0 for card in cards}
        if len(capabilities) > 1 and max(capabilities) >= kernels.HOPPER:
            # From Hopper on, a rank sets up all-reduce kernels that wait for every other rank.
            return f"vLLM cannot share a stage between capability {max(capabilities)} and others"
        return None

    def speculation_refusal(self, model: Architecture, draft: str) -> str | None:
        if model.family.startswith("qwen4_exp") and draft not in (NGRAM, MTP):
            return f"vLLM drafts for the {model.family} family only with ngram or mtp"
        return super().speculation_refusal(model, draft)

    def draft_refusal(self, draft: Model, tp: int) -> str | None:
        if not self.tp_refusal(draft.architecture, tp):
            return None
        return f"vLLM shards the draft model too, and {draft.source} cannot be cut in {tp}"

    def layout_refusal(self, plan: Plan, replica: Replica) -> str | None:
        cards = plan.fleet.cards
        kinds = {
            (len(stage.cards), stage.dtype, stage.weights, stage.kv, cards[rank.id].type.platform)
            for stage in replica.stages
            for rank in stage.cards
        }
        if len(kinds) > 1:
            return "vLLM needs one TP degree, device and format for all stages"
        draft = plan.draft_model.architecture if plan.draft_model else None
        pool = self.hybrid_pool(replica, plan.fleet, plan.model.architecture, draft)
        if pool and (needed := pool.layout.longest_request_blocks(pool.limits) + 1) > pool.blocks:
            return (
                f"vLLM needs {needed:,.0f} KV blocks for these limits, and it has {pool.blocks:,}. "
                "Lower max_context or max_batch_tokens"
            )
        return None

    def kv_offload_refusal(self, card: CardType) -> str | None:
        return "vLLM does not offload KV from a CPU" if card.device == "cpu" else None

    def kv_transfer_refusal(
        self, model: Architecture, source: TransferEnd, target: TransferEnd
    ) -> str | None:
        """The rules of vLLM's NIXL connector."""
        sender, receiver = source.formats, target.formats
        stateful = model.has(LinearAttention)
        if sender.kv == "fp8" and len(kernels.head_sizes(model)) > 1:
            return "NIXL cannot split the fp8 blocks of layers with unlike head sizes"
        if (sender.dtype, sender.kv) != (receiver.dtype, receiver.kv):
            return "vLLM needs the same activation and KV formats at both ends"
        if source.draft != target.draft:
            return "NIXL needs the same draft model or MTP head at both ends"
        if target.stages > 1:
            return "vLLM cannot receive KV in a pipeline"
        if source.stages > 1 and stateful:
            return "vLLM cannot send the state of linear attention from a pipeline"
        if source.stages > 1 and model.has(CompressedAttention):
            return "vLLM cannot send compressed KV from a pipeline"
        backends = {
            str(self.attention_backend(model, end.formats, card, end.tp))
            for end in (source, target)
            for card in end.cards
        }
        if len(backends) > 1:
            names = " and ".join(sorted(backends))
            return f"NIXL needs one attention back end on every card, and these take {names}"
        if not _can_reshard(model, source.tp, target.tp):
            return f"vLLM cannot move this model's KV from TP{source.tp} to TP{target.tp}"
        return None


def _cuda_capability(card: CardType) -> float | None:
    return card.compute_capability if card.platform == "cuda" else None


def _too_old(card: CardType, least: float, subject: str) -> str | None:
    if (capability := _cuda_capability(card)) and capability < least:
        return f"{subject} needs compute capability {least}, and {card.name} has {capability}"
    return None


def _has_indexer(model: Architecture) -> bool:
    return any(layer.cache_spec().indexer_values for layer in model.distinct_layers)


def _is_microscaled(model: Architecture) -> bool:
    return any(scheme.encoding in ("mxfp4", "mxfp8") for scheme in model.schemes)


def _checkpoint_refusal(model: Architecture, card: CardType) -> str | None:
    """Why the card has no kernel for the checkpoint's quantized matrices."""
    nvfp4 = any(scheme.encoding == "nvfp4" for scheme in model.schemes)
    if card.device == "xpu" and (nvfp4 or model.packing == "modelopt mixed"):
        return f"vLLM does not load NVFP4 or ModelOpt's mixed precision on {card.name}"
    if _is_microscaled(model):
        return _too_old(card, kernels.AMPERE, "vLLM's MXFP4 and MXFP8")
    if model.packing == "modelopt" and model.quantization == "fp8":
        return _too_old(card, kernels.AMPERE, "vLLM's ModelOpt FP8")
    if model.quantization == "w8a8" and (_cuda_capability(card) or 0) >= kernels.BLACKWELL:
        return f"vLLM has no int8 matrix kernel for {card.name}"
    return None


def _first_shared_kv(model: Architecture) -> int:
    """The first layer whose cache a later one reads, or else the number of layers."""
    owners: dict[int | None, int] = {}  # the last layer with a cache, for each window
    first = len(model.layers)
    for index, attention in enumerate(layer.attention for layer in model.layers):
        if isinstance(attention, GroupedAttention) and attention.shares_kv:
            first = min(first, owners.get(attention.window, 0))
        else:
            owners[attention.window] = index
    return first


def _can_reshard(model: Architecture, sending: int, receiving: int) -> bool:
    """Whether NIXL maps the cache of one TP degree onto that of another."""
    if sending == receiving:
        return True
    if max(sending, receiving) % min(sending, receiving):
        return False
    if model.has(LinearAttention):
        # A block holds as many tokens as weigh one state, so copies of a KV head change its size.
        return max(sending, receiving) <= model.kv_heads
    if model.has(LatentAttention) or model.has(CompressedAttention):
        return True
    return sending <= max(receiving, model.kv_heads)
