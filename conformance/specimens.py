"""The models that the sweeps try: each family, each checkpoint format, and any that are given.

Each is cut down to the first layers that show all its kinds of layer. That changes no rule, and
lets vLLM build it in a fraction of a second.
"""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
import yaml
from reference.checkpoints import folder_of, published_form
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from mixfleet.common.errors import InputError
from mixfleet.planner.models import catalogue
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.sources import load_model

LISTED = yaml.safe_load(Path(__file__).with_name("specimens.yaml").read_text())
FAMILIES, FORMATS = LISTED["families"], LISTED["formats"]
PER_LAYER_TEXTS = ("hybrid_override_pattern", "index_topk_pattern")

_ROOT = TemporaryDirectory(prefix="mixfleet-specimens-")


def given_in(folder: Path | None) -> list[str]:
    """The models in a folder, of those that mixfleet can read."""
    readable = []
    for config in sorted(folder.glob("*/config.json")) if folder else ():
        with suppress(InputError):
            readable.append(load_model(str(config.parent)).source)
    return readable


@cache
def specimen(name: str, checkpoint_format: str | None = None) -> Model:
    """One of `FAMILIES`, a name in the catalogue or a folder, perhaps in one of `FORMATS`."""
    config = _config(FAMILIES.get(name, name))
    if checkpoint_format:
        config["quantization_config"] = FORMATS[checkpoint_format]
    folder = Path(_ROOT.name, f"{Path(name).name}-{checkpoint_format}")
    layers = [(layer.attention, layer.mlp) for layer in _saved(config, folder).architecture.layers]
    kept = max(2, 1 + max(map(layers.index, set(layers))))
    _shorten(config.get("text_config", config), len(layers), kept)
    return _saved(config, folder)


def uncut(name: str, source: str | dict) -> Model:
    """A model with all its layers, from a value such as those of `FAMILIES`."""
    return _saved(_config(source), Path(_ROOT.name, f"{name}-uncut"))


def _config(source: str | dict) -> dict:
    if isinstance(source, dict):
        settings = dict(source)
        # By name, as vLLM registers classes of its own for some model types.
        config_class = getattr(transformers, CONFIG_MAPPING_NAMES[settings.pop("model_type")])
        config = config_class(dtype="bfloat16", **settings)
        return published_form(json.loads(config.to_json_string(use_diff=False)))
    if catalogue.look_up(source):
        source = folder_of(load_model(source))
    return dict(load_model(source).config)


def _shorten(config: dict, layers: int, kept: int) -> None:
    for key, value in config.items():
        if key in ("num_hidden_layers", "num_layers"):
            config[key] = kept
        elif key == "per_layer_config":
            config[key] = {
                index: each for index, each in (value or {}).items() if int(index) < kept
            }
        elif (isinstance(value, list) or key in PER_LAYER_TEXTS) and len(value or "") >= layers:
            config[key] = value[:kept] + value[layers:]  # the rest is for the MTP head


def _saved(config: dict, folder: Path) -> Model:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return load_model(str(folder))
