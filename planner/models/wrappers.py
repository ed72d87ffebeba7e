"""Multimodal models, which wrap a text model. We only count the parameters of their towers."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from mixfleet.common.errors import InputError
from mixfleet.planner.models.config import Config


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _encoder_layer(hidden: int, width: int) -> int:
    return 4 * (_linear(hidden, hidden) + hidden) + _linear(hidden, width) + _linear(width, hidden)


def _video_patches(vision: Config, hidden: int) -> int:
    pixels = vision.integer("temporal_patch_size", 2) * vision.integer("patch_size") ** 2
    return _linear(vision.integer("in_channels", 3) * pixels, hidden)


def _siglip(vision: Config, text_hidden: int) -> int:
    hidden, patch = vision.integer("hidden_size"), vision.integer("patch_size")
    positions = (vision.integer("image_size") // patch) ** 2
    embedding = _linear(vision.integer("num_channels", 3) * patch**2, hidden) + positions * hidden
    layer = _encoder_layer(hidden, vision.integer("intermediate_size"))
    norms_and_projector = (3 + text_hidden) * hidden
    return embedding + vision.integer("num_hidden_layers") * layer + norms_and_projector


def _qwen(vision: Config, text_hidden: int) -> int:
    hidden = vision.integer("hidden_size")
    embedding = _video_patches(vision, hidden) + vision.integer("num_position_embeddings") * hidden
    layer = _encoder_layer(hidden, vision.integer("intermediate_size"))
    merged = hidden * vision.integer("spatial_merge_size", 2) ** 2
    merger = 2 * hidden + _linear(merged, merged) + _linear(merged, text_hidden)
    # DeepStack feeds the first text layers from more mergers, which normalise after they merge.
    deepstack = len(vision.items("deepstack_visual_indexes", int)) * (
        merger + 2 * (merged - hidden)
    )
    return embedding + vision.integer("depth") * layer + merger + deepstack


def _glm(vision: Config, text_hidden: int) -> int:
    hidden, width = vision.integer("hidden_size"), vision.integer("intermediate_size")
    biases = 5 * hidden + 2 * width if vision.flag("attention_bias", True) else 0
    norms = 2 * hidden + 2 * (hidden // vision.integer("num_heads"))
    layer = 4 * hidden**2 + 3 * hidden * width + biases + norms
    merged = hidden * vision.integer("spatial_merge_size", 2) ** 2
    downsample = hidden + _linear(merged, text_hidden)
    merger = text_hidden * (text_hidden + 2 + 3 * vision.integer("projection_intermediate_size"))
    return _video_patches(vision, hidden) + vision.integer("depth") * layer + downsample + merger


def _qwen2_5(vision: Config, text_hidden: int) -> int:
    hidden, width = vision.integer("hidden_size"), vision.integer("intermediate_size")
    layer = (
        4 * _linear(hidden, hidden) + 2 * (hidden + _linear(hidden, width)) + _linear(width, hidden)
    )
    merged = hidden * vision.integer("spatial_merge_size", 2) ** 2
    merger = _linear(merged, merged) + _linear(merged, text_hidden)
    return _video_patches(vision, hidden) + vision.integer("depth") * layer + merger


def _gemma4(vision: Config, text_hidden: int) -> int:
    hidden, head_dim = vision.integer("hidden_size"), vision.integer("head_dim", 64)
    heads = vision.integer("num_attention_heads") + vision.integer("num_key_value_heads")
    layer = (
        hidden * (2 * heads * head_dim + 3 * vision.integer("intermediate_size") + 4) + 2 * head_dim
    )
    inputs = 3 * vision.integer("patch_size") ** 2 + 2 * vision.integer(
        "position_embedding_size", 10240
    )
    return (inputs + text_hidden) * hidden + vision.integer("num_hidden_layers") * layer


def _gemma4_audio(audio: Config, text_hidden: int) -> int:
    hidden, outputs = audio.integer("hidden_size", 1024), audio.integer("output_proj_dims", 1536)
    vectors = 9 + audio.integer("conv_kernel_size", 5)
    layer = hidden * (24 * hidden + vectors) + hidden // audio.integer("num_attention_heads", 8)
    first, second = 128, 32  # the channels of its two convolutions
    subsampler = 10 * first + (9 * first + 1) * second + first // 4 * second * hidden
    projector = _linear(hidden, outputs) + outputs * text_hidden
    return subsampler + audio.integer("num_hidden_layers", 12) * layer + projector


def _gemma4_patches(vision: Config, text_hidden: int) -> int:
    """The unified models have no encoder: they embed patches directly."""
    pixels = 3 * (vision.integer("patch_size", 16) * vision.integer("pooling_kernel_size", 3)) ** 2
    width, positions = vision.integer("mm_embed_dim", 3840), vision.integer("mm_posemb_size", 1120)
    return 2 * pixels + _linear(pixels, width) + (2 * positions + 4 + text_hidden) * width


def _gemma4_frames(audio: Config, text_hidden: int) -> int:
    return audio.integer("audio_embed_dim", 640) * text_hidden


def _llama4(vision: Config, text_hidden: int) -> int:
    hidden, width = vision.integer("hidden_size"), vision.integer("intermediate_size")
    patch = vision.integer("patch_size")
    embedding = (3 * patch**2 + (vision.integer("image_size") // patch) ** 2 + 6) * hidden
    adapter = (
        width * vision.integer("projector_input_dim") + vision.integer("projector_output_dim") ** 2
    )
    layers = vision.integer("num_hidden_layers") * _encoder_layer(hidden, width)
    return embedding + layers + adapter + vision.integer("vision_output_dim") * text_hidden


def _pixtral(vision: Config, text_hidden: int) -> int:
    hidden = vision.integer("hidden_size")
    layer = hidden * (4 * hidden + 3 * vision.integer("intermediate_size") + 2)
    embedding = (3 * vision.integer("patch_size") ** 2 + 1) * hidden
    projector = hidden * (1 + 4 * hidden + text_hidden) + text_hidden**2
    return embedding + vision.integer("num_hidden_layers") * layer + projector


def _moonvit(vision: Config, text_hidden: int) -> int:
    vision = vision.respelt({f"vt_{key}": key for key in ENCODER_KEYS})
    vision = vision.respelt(
        {f"init_pos_emb_{side}": f"pos_emb_{side}" for side in ("height", "width")}
    )
    hidden = vision.integer("hidden_size")
    positions = vision.integer("pos_emb_height", 64) * vision.integer("pos_emb_width", 64)
    embedding = _linear(3 * vision.integer("patch_size") ** 2, hidden) + (positions + 4) * hidden
    layer = _encoder_layer(hidden, vision.integer("intermediate_size"))
    merged = hidden * abs(prod(vision.items("merge_kernel_size", int) or [2, 2]))
    projector = _linear(merged, merged) + _linear(merged, text_hidden)
    return embedding + vision.integer("num_hidden_layers") * layer + projector


def _minimax(vision: Config, text_hidden: int) -> int:
    hidden = vision.integer("hidden_size")
    layer = _encoder_layer(hidden, vision.integer("intermediate_size"))
    merged = text_hidden * vision.integer("spatial_merge_size", 2) ** 2
    projector = sum(_linear(n, text_hidden) for n in (hidden, text_hidden, merged, text_hidden))
    embedding = _video_patches(vision, hidden) + hidden
    return embedding + vision.integer("num_hidden_layers") * layer + projector


def _step(vision: Config, text_hidden: int) -> int:
    vision = vision.respelt({"width": "hidden_size", "layers": "num_hidden_layers"})
    hidden, patch = vision.integer("hidden_size", 1536), vision.integer("patch_size", 14)
    layer = (
        _encoder_layer(hidden, int(hidden * vision.number("mlp_ratio", 8960 / 1536))) + 2 * hidden
    )
    embedding = (3 * patch**2 + (vision.integer("image_size", 728) // patch) ** 2 + 2) * hidden
    downsamplers = _linear(9 * hidden, 2 * hidden) + _linear(18 * hidden, 4 * hidden)
    layers = vision.integer("num_hidden_layers", 47) * layer
    return embedding + layers + downsamplers + 4 * hidden * text_hidden


def _any_encoder(tower: Config, text_hidden: int) -> int:
    """Estimate an unknown tower: a transformer, of ViT-L's size where its config does not say."""
    for spellings in OTHER_ENCODER_KEYS:
        tower = tower.respelt(dict(zip(spellings, ENCODER_KEYS, strict=True)))
    hidden = tower.integer("hidden_size", 1024)
    layer = _encoder_layer(hidden, tower.integer("intermediate_size", 4 * hidden))
    projector = _linear(4 * hidden, text_hidden) + _linear(text_hidden, text_hidden)
    return tower.integer("num_hidden_layers", 24) * layer + projector


ENCODER_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers")
OTHER_ENCODER_KEYS = (
    ("embed_dim", "mlp_dim", "depth"),
    ("d_model", "encoder_ffn_dim", "encoder_layers"),
)

Tower = Callable[[Config, int], int]  # counts parameters, given the text model's hidden size


@dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type`. One that is not in `WRAPPERS` has these defaults."""

    text: str | None = None  # the family of its text model, where the config does not name one
    vision: Tower = _any_encoder
    audio: Tower = _any_encoder

    def tower_parameters(self, config: Config, text_hidden: int) -> int:
        total = 0
        for key, count in ("vision_config", self.vision), ("audio_config", self.audio):
            if key in config:
                try:
                    total += count(config.section(key), text_hidden)
                except InputError:  # it omits a dimension, which is no reason to refuse the model
                    total += _any_encoder(config.section(key), text_hidden)
        return total


QWEN_WRAPPERS = (
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4",
    "qwen4_moe",
    "qwen4_exp",
)
WRAPPERS = {
    **{name: Wrapper(f"{name}_text", _qwen) for name in QWEN_WRAPPERS},
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", _qwen2_5),
    "gemma3": Wrapper("gemma3_text", _siglip),
    "gemma4": Wrapper("gemma4_text", _gemma4, _gemma4_audio),
    "gemma4_unified": Wrapper("gemma4_unified_text", _gemma4_patches, _gemma4_frames),
    "glm5_next": Wrapper("glm5_next_text", _glm),
    "llama4": Wrapper("llama4_text", _llama4),
    "mistral3": Wrapper("mistral", _pixtral),
    "kimi_k25": Wrapper("deepseek_v3", _moonvit),
    "minimax_m3_vl": Wrapper("minimax_m3_vl_text", _minimax),
    "step3p7": Wrapper("step3p5", _step),
}
# LLaVA's configs leave out whichever dimensions of the text model equal transformers' defaults.
_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
OMITTED_DIMENSIONS = {
    "llama": {**_7B, "intermediate_size": 11008},
    "mistral": {**_7B, "intermediate_size": 14336},
}
