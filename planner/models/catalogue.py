"""The dimensions of well-known models, so that they plan offline and without gated access."""

from copy import deepcopy
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

SHAPE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
)
CONFIG_KEYS = {
    "family": "model_type",
    "vocab": "vocab_size",
    "context": "max_position_embeddings",
    "eps": "rms_norm_eps",
    "theta": "rope_theta",
    "window": "sliding_window",
    "tied": "tie_word_embeddings",
    "experts": "num_experts",
    "active": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "mtp": "num_nextn_predict_layers",
    "dense_layers": "first_k_dense_replace",
}


@cache
def configs_by_id() -> dict[str, dict[str, Any]]:
    configs: dict[str, dict[str, Any]] = {}
    text = (files("mixfleet.planner.models") / "catalogue.yaml").read_text(encoding="utf-8")
    for series in yaml.load(text, yaml.CSafeLoader):
        for model in series.pop("models"):
            entry = {"dtype": "bfloat16", **series, **model}
            owner, names = entry.pop("owner"), entry.pop("names")
            config = dict(zip(SHAPE_KEYS, entry.pop("shape"), strict=True))
            config |= {CONFIG_KEYS.get(key, key): value for key, value in entry.items()}
            if wrapper := config.pop("wrapper", None):
                config = _wrapped(wrapper, config)
            configs |= {f"{owner}/{name}": config for name in names}
    return configs


def _wrapped(model_type: str, text: dict[str, Any]) -> dict[str, Any]:
    """Nest a text model's config in a multimodal one, as its publisher does."""
    vision = text.pop("vision_config")
    shared = {key: value for key, value in text.items() if key in ("dtype", "tie_word_embeddings")}
    return {"model_type": model_type, **shared, "text_config": text, "vision_config": vision}


def _fold(name: str) -> str:
    """Normalise a name. Llama repositories go by names with and without "Meta-" and "-hf"."""
    return name.casefold().replace("meta-llama-", "llama-").removesuffix("-hf")


@cache
def _ids_by_alias() -> dict[str, str]:
    return {_fold(alias): id_ for id_ in configs_by_id() for alias in (id_, id_.partition("/")[2])}


def look_up(name: str) -> tuple[str, dict[str, Any]] | None:
    """A model's Hub id and config. The name may be in any case, and may leave out the owner."""
    model_id = _ids_by_alias().get(_fold(name))
    return (model_id, deepcopy(configs_by_id()[model_id])) if model_id else None


def hint(name: str) -> str:
    """A sentence to append, if the name is close to one of the catalogue's."""
    # A name that only lacks its ending, such as "-Instruct", is nearer than another version.
    longer = sorted((a for a in _ids_by_alias() if a.startswith(f"{_fold(name)}-")), key=len)
    nearest = longer or get_close_matches(_fold(name), _ids_by_alias(), n=1, cutoff=0.8)
    return f" Did you mean '{_ids_by_alias()[nearest[0]]}'?" if nearest else ""
