"""The memory that a multimodal checkpoint's vision encoder takes, though only text is sent.

An engine that is started as it comes loads the encoder, and runs it on its largest images before it
sizes the KV cache. A plan's commands turn the encoder off, so only `estimate` counts this.
"""

from typing import NamedTuple

from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.config import Config

_VALUE_BYTES = 2
_LARGEST_IMAGE_TOKENS = 16_384  # of an encoder that takes any resolution, as Qwen's do
_HIDDEN_COPIES = 6  # the residual stream, its norm, and the queries, keys, values and output


class VisionMemory(NamedTuple):
    """What one rank holds for the encoder."""

    weights_bytes: float = 0.0
    peak_bytes: float = 0.0  # while it runs, which is never during a step of the text model
    cache_bytes: float = 0.0  # of its outputs


def vision_memory(model: Model, tp: int, batch_tokens: int) -> VisionMemory:
    if not model.architecture.vision_parameters:
        return VisionMemory()
    config = Config(model.config, model.source)
    vision = config.section("vision_config")
    patch = vision.integer("patch_size", 14)
    if "mm_tokens_per_image" in config:  # images of one size
        image_patches = (vision.integer("image_size", 224) // patch) ** 2
        tokens = batch_tokens
        patches = tokens / config.integer("mm_tokens_per_image") * image_patches
    else:
        any_resolution = "spatial_merge_size" in vision
        tokens = max(batch_tokens, _LARGEST_IMAGE_TOKENS) if any_resolution else batch_tokens
        patches = tokens * vision.integer("spatial_merge_size", 2) ** 2
    hidden = vision.integer("hidden_size", 1024)
    pixels = 3 * patch**2 * vision.integer("temporal_patch_size", 1)
    inner = 2 * vision.integer("intermediate_size", 4 * hidden) / tp
    return VisionMemory(
        weights_bytes=model.architecture.vision_parameters / tp * _VALUE_BYTES,
        peak_bytes=patches * (pixels + _HIDDEN_COPIES * hidden + inner) * _VALUE_BYTES,
        cache_bytes=tokens * model.architecture.hidden * _VALUE_BYTES,
    )
