"""What mixfleet's own engine can run."""

from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.engines.native_kernels import NativeKernels
from mixfleet.planner.models.architecture import (
    Architecture,
    Attention,
    Experts,
    Indexer,
    LatentAttention,
    LinearAttention,
    Model,
)
from mixfleet.planner.plan.placement import MTP, PAGE_TOKENS, Formats

NATIVE_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "glm", "glm4"),
    *("mixtral", "qwen3_moe", "glm4_moe", "glm4_moe_lite", "deepseek_v3"),
    *("deepseek_v32", "glm_moe_dsa", "glm5_next_text"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
)
NATIVE_WRAPPERS = ("glm5_next", "qwen3_5", "qwen3_5_moe")  # of which it loads the text model
NATIVE_PACKINGS = (
    *("fp8", "fbgemm_fp8", "modelopt", "compressed-tensors"),
    *("awq gemm", "gptq v1", "gptq v2"),
)
NATIVE_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


class NativeCapabilities(NativeKernels):
    title = "native"
    runs_ahead = True
    loads_whole_checkpoint = False
    hop_pick_bytes = 4
    runs_mtp_head = True
    shards_draft_model = False
    max_grammar_items = 5000
    resumes_grammars = True

    def architecture_refusal(self, model: Architecture) -> str | None:
        return native_refusal(model)

    def model_refusal(self, model: Model, draft: Model | None) -> str | None:
        if reason := super().model_refusal(model, draft):
            return reason
        if reason := native_refusal(model.architecture):
            return reason
        if draft and (reason := native_refusal(draft.architecture)):
            return f"for the draft model, {reason}"
        return None

    def kv_refusal(self, model: Architecture, formats: Formats, card: CardType) -> str | None:
        return "the native engine's smallest KV format is 8 bits" if formats.kv == "int4" else None

    def speculation_refusal(self, model: Architecture, draft: str) -> str | None:
        if draft == MTP and model.mtp_modules > 1:
            return f"the native engine runs an MTP head of one module, not {model.mtp_modules}"
        return None

    def kv_offload_refusal(self, card: CardType) -> str | None:
        return None


def native_refusal(architecture: Architecture) -> str | None:
    """Why the native engine cannot run the model, as a clause; None if it can."""
    if architecture.family not in NATIVE_FAMILIES:
        return (
            f"the native engine does not run the {architecture.family} family, "
            f"only {', '.join(NATIVE_FAMILIES)}"
        )
    if architecture.quantization and architecture.packing not in NATIVE_PACKINGS:
        return f"the native engine does not load {architecture.packing} checkpoints"
    if architecture.wrapper and architecture.wrapper not in NATIVE_WRAPPERS:
        return (
            f"the native engine does not load multimodal checkpoints, as {architecture.wrapper} is"
        )
    for scheme in sorted(architecture.schemes, key=repr):
        if scheme.encoding:
            return f"the native engine does not load {scheme.encoding} weights"
        if scheme.group and architecture.packing == "modelopt":
            return "the native engine does not load ModelOpt's FP8 in blocks"
    if architecture.packing == "awq gemm" and architecture.quantization == "int8":
        return "the native engine loads AWQ checkpoints in 4 bits only"
    for mlp in {layer.mlp for layer in architecture.layers}:
        if isinstance(mlp, Experts) and not _can_route(mlp):
            routing = mlp.routing
            return (
                f"the native engine cannot pick {mlp.active} of {mlp.count} experts "
                f"from {routing.active_groups} of {routing.groups} groups"
            )
    for layer in architecture.distinct_layers:
        if reason := _attention_refusal(layer.attention):
            return reason
    if architecture.shared_picks and _first_indexer_is_shared(architecture):
        return "the model's first indexer is marked as shared, and has none to share with"
    if architecture.activation != "silu":
        return f"the native engine has no {architecture.activation} activation, only silu"
    if (kind := architecture.rope.scaling.get("rope_type", "default")) not in NATIVE_ROPE_TYPES:
        return f"the native engine has no {kind} RoPE scaling"
    return None


def _attention_refusal(attention: Attention) -> str | None:
    match attention:
        case LatentAttention(indexer=Indexer(pool=pool)) if PAGE_TOKENS % pool:
            return f"the native engine's pages of {PAGE_TOKENS} tokens hold no pools of {pool}"
        case LatentAttention(indexer=Indexer(pool=pool, reads_tail=False)) if pool > 1:
            return "the native engine's sparse attention always reads the latest tokens"
        case LinearAttention(heads=heads, key_heads=key_heads) if heads % key_heads:
            return f"its {heads} linear-attention heads do not divide among {key_heads} key heads"
    return None


def _first_indexer_is_shared(architecture: Architecture) -> bool:
    shapes = (layer.attention for layer in architecture.layers)
    first = next(each.indexer for each in shapes if isinstance(each, LatentAttention))
    return bool(first and first.shared)


def _can_route(experts: Experts) -> bool:
    """Whether our router can pick its experts. A group is judged by its best two."""
    routing = experts.routing
    each, left_over = divmod(experts.count, routing.groups)
    enough = each >= 2 and each * routing.active_groups >= experts.active
    return routing.active_groups >= routing.groups or (enough and not left_over)
