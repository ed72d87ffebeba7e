"""Finds a model by path or by name, and reads it without downloading weights."""

import re
from pathlib import Path
from typing import Any

from mixfleet.common.errors import InputError
from mixfleet.planner.models import catalogue, gguf
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.config import Config, read_json
from mixfleet.planner.models.headers import Headers, read_local_headers, read_stored
from mixfleet.planner.models.quantization.methods import method_name
from mixfleet.planner.models.reader import read_architecture

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)", re.ASCII)
MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"


def load_model(source: str) -> Model:
    """Read a folder, a config.json, a name in the catalogue or a Hub id, tried in that order."""
    if path := _existing_path(source):
        return _from_path(path)
    if entry := catalogue.look_up(source):
        model_id, config = entry
        architecture = read_architecture(config, model_id)
        return Model(model_id, None, architecture, config, origin="the built-in catalogue")
    if HUB_ID.fullmatch(source) and not source.lower().endswith(".gguf"):
        return _from_hub(source)
    gguf.refuse_by_name(source)
    raise InputError(
        f"the model '{source}' is not a file, a folder or a Hub id (OWNER/NAME)."
        + catalogue.hint(source)
    )


def config_file(model: Model) -> Path | None:
    """The config.json that a model was read from, if it was given by its path."""
    path = _existing_path(model.source)
    return path / "config.json" if path and path.is_dir() else path


def unnamed_quantization(model: Model) -> dict[str, Any] | None:
    """ModelOpt's settings with their method, if the checkpoint does not name it.

    An engine that is not given them takes such a checkpoint for an unquantized one.
    """
    settings = model.config.get("quantization_config")
    if not isinstance(settings, dict) or "quant_algo" not in settings or "quant_method" in settings:
        return None
    return {"quant_method": "modelopt", **settings}


def _existing_path(source: str) -> Path | None:
    try:
        path = Path(source).expanduser()
        if not source or not path.exists():
            return None
    except (OSError, RuntimeError):  # an overlong name, or the home of an unknown user
        return None
    # In the Hub's cache a config.json is a link, which leads away from its weights.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _from_path(path: Path) -> Model:
    gguf.refuse_path(path)
    file = path / "config.json" if path.is_dir() else path
    if path.is_dir() and not file.exists():
        raise InputError(f"the folder {path} has no config.json.")
    if file.suffix in (".safetensors", ".bin"):
        raise InputError(f"{file} holds weights. Give a folder with a config.json, or that file.")
    headers = read_local_headers(file.parent) if file.name == "config.json" else None
    return _model(str(path), None, _read_config(file), headers, str(file), file.name)


def _from_hub(repo: str) -> Model:
    from mixfleet.planner.models import hub  # late, because it loads an HTTP client

    snapshot = hub.fetch_snapshot(repo, (MODELOPT_FILE, GPTQ_FILE))
    config = _read_config(snapshot.folder / "config.json")
    read_architecture(config, repo)  # refuse an unknown model before fetching its many headers
    headers = read_local_headers(snapshot.folder)
    if headers is None and snapshot.online:
        headers = hub.fetch_headers(snapshot)
    origin = "the Hub's config.json" if snapshot.online else "the Hub's cached config.json"
    return _model(repo, snapshot.folder.name, config, headers, repo, origin)


def _read_config(file: Path) -> dict[str, Any]:
    """Read a config, adding the quantization that some tools declare only in a file beside it."""
    config = read_json(file)
    stated = Config(config, str(file)).section("quantization_config")
    if stated.values and method_name(stated) != "modelopt":
        return config
    if (beside := file.with_name(MODELOPT_FILE)).is_file():
        declared = Config(read_json(beside), str(beside))
        settings = {**declared.section("quantization").values, **stated.values}
        # Without a producer the method is only implied, as `unnamed_quantization` needs to see.
        if not stated.values and "producer" in declared:
            settings["quant_method"] = "modelopt"
        config["quantization_config"] = settings
    elif not stated.values and (beside := file.with_name(GPTQ_FILE)).is_file():
        config["quantization_config"] = {"quant_method": "gptq", **read_json(beside)}
    return config


def _model(
    source: str,
    revision: str | None,
    config: dict[str, Any],
    headers: Headers | None,
    where: str,
    origin: str,
) -> Model:
    architecture = read_architecture(config, where)
    stored = read_stored(headers, architecture, where) if headers else None
    if stored:
        architecture = read_architecture(config, where, stored)
    return Model(source, revision, architecture, config, stored, origin)
