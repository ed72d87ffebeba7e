"""Gives vLLM a model as a folder that holds only its config."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from mixfleet.executor.engines.vllm.commands import (
    Ports,
    Site,
    VllmCommand,
    command_for,
    nodes_of,
)
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.families import FAMILIES
from mixfleet.planner.models.sources import config_file
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan

_ROOT = TemporaryDirectory(prefix="mixfleet-conformance-")
_FOLDERS: dict[str, str] = {}


def commands_of(plan: Plan, replica: Replica) -> list[VllmCommand]:
    """The command line of each of a replica's nodes, with the first node's first."""
    plan = replace(plan, model=replace(plan.model, source=folder_of(plan.model)))
    site = Site(
        listen="127.0.0.1",
        head="127.0.0.1",
        ports=Ports(http=8100, meeting=8101, hand_off=8102),
        draft=folder_of(plan.draft_model) if plan.draft_model else None,
    )
    return [command_for(plan, node, site) for node in nodes_of(plan.fleet, replica)]


def folder_of(model: Model) -> str:
    """A model's own folder, or one that is written from its entry in the catalogue."""
    if file := config_file(model):
        return str(file.parent)
    if model.source not in _FOLDERS:
        config = deepcopy(dict(model.config))
        text = config.get("text_config", config)
        text |= {**FAMILIES[model.architecture.family].defaults, **text}
        config = published_form(config)
        _FOLDERS[model.source] = mkdtemp(dir=_ROOT.name)
        Path(_FOLDERS[model.source], "config.json").write_text(json.dumps(config))
    return _FOLDERS[model.source]


def published_form(config: dict) -> dict:
    """A config with the keys that publishers write and vLLM wants, but planning does not."""
    classes = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    config = config | {
        "architectures": config.get("architectures") or [classes[config["model_type"]]]
    }
    if experts := config.get("num_experts"):  # the catalogue has one spelling for all families
        config |= {"num_local_experts": experts, "n_routed_experts": experts}
    if config.get("quantization_config", {}).get("quant_method") == "fp8":
        config["quantization_config"] = {"activation_scheme": "dynamic"} | config[
            "quantization_config"
        ]
    return config
