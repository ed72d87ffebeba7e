"""Writes and reads the plan file's "model" key, which is enough to rebuild a model offline."""

from collections.abc import Mapping
from typing import Any

from mixfleet.common.errors import InputError
from mixfleet.planner.models.architecture import Model, Stored
from mixfleet.planner.models.config import Config
from mixfleet.planner.models.reader import DTYPES, read_architecture

WHERE = "the plan's model"


def model_to_document(model: Model) -> dict[str, Any]:
    document = {"source": model.source, "revision": model.revision, "config": dict(model.config)}
    return document | ({"stored": _stored_to_document(model.stored)} if model.stored else {})


def model_from_document(document: object) -> Model:
    if not isinstance(document, Mapping):
        raise InputError(f"{WHERE} must be an object.")
    fields = Config(document, WHERE)
    source = fields.text("source")
    revision = fields.text("revision") if "revision" in fields else None
    if "config" not in fields:
        fields.fail("'config' is missing. Make the plan again with `mixfleet plan`.")
    config = fields.section("config")
    stored = _stored_from_document(fields.section("stored")) if "stored" in fields else None
    architecture = read_architecture(config.values, config.where, stored)
    return Model(source, revision, architecture, config.values, stored, "the plan file")


def _stored_to_document(stored: Stored) -> dict[str, Any]:
    """Write what the headers said, listing layers of the same sizes once with their indices."""
    if not stored.layers:
        return {"dtype": stored.dtype}
    kinds: dict[tuple[tuple[str, int], ...], list[int]] = {}
    for index, sizes in enumerate(stored.layers):
        kinds.setdefault(tuple(sizes.items()), []).append(index)
    return {
        "dtype": stored.dtype,
        "layers": [{"indices": indices, "bytes": dict(sizes)} for sizes, indices in kinds.items()],
        "head": dict(stored.head),
    }


def _stored_from_document(fields: Config) -> Stored:
    def sizes(section: Config) -> dict[str, int]:
        return {module: section.integer(module, least=0) for module in section.values}

    by_index: dict[int, dict[str, int]] = {}
    for entry in fields.items("layers", dict):
        kind = Config(entry, f"{fields.where}: layers")
        by_index |= dict.fromkeys(kind.items("indices", int), sizes(kind.section("bytes")))
    if sorted(by_index) != list(range(len(by_index))):
        fields.fail("'layers' skips a layer.")
    return Stored(
        dtype=fields.choice("dtype", {name: name for name in DTYPES.values()}),
        layers=tuple(by_index[index] for index in sorted(by_index)),
        head=sizes(fields.section("head")),
    )
