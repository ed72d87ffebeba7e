"""Saves and loads a plan as one JSON document, which holds its model, fleet and engine too."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any, Literal, NotRequired, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from typing_extensions import TypedDict

from mixfleet.common.errors import InputError, invalid_json
from mixfleet.common.files import later_format, read_text
from mixfleet.common.outputs import OutputFile, OutputKind
from mixfleet.hardware_profiles.engines import engine_from_document, engine_to_document
from mixfleet.hardware_profiles.fleet_file.document import fleet_to_document
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.models.architecture import Model, Stored
from mixfleet.planner.models.config import Config
from mixfleet.planner.models.reader import DTYPES, read_architecture
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import (
    Advice,
    AnyPlan,
    Baseline,
    Bottleneck,
    Bursts,
    IdleCard,
    JointBaseline,
    JointPlan,
    LikelyRange,
    Plan,
    Predicted,
    Price,
    Purchase,
    Reuse,
    SolverSummary,
    Transition,
    WorstLoss,
    model_plan,
)
from mixfleet.planner.plan.verify import faults, joint_faults
from mixfleet.planner.workload.workload import Slo, Workload

PLAN_FORMAT, JOINT_PLAN_FORMAT = 1, 2  # for one model, and for several
_FAULTS_SHOWN = 5
_PLAN_KEYS = re.compile(r'"replicas"\s*:|"format"\s*:\s*[0-9]+\s*,\s*"model"')
_NOT_A_PLAN = "it is not a plan, which `mixfleet plan FLEET -o FILE` writes."


class _Records(TypedDict):
    """The fields of a plan that are written just as they are.

    Saved plans lack any field that is added, so it must be `NotRequired` or have a default.
    """

    name: NotRequired[str | None]
    workload: Workload
    objective: Literal["throughput", "latency", "cost"]
    rate: NotRequired[float | None]
    survive: NotRequired[int]
    targets: Slo
    dropped_targets: NotRequired[Slo | None]
    replicas: tuple[Replica, ...]
    idle: tuple[IdleCard, ...]
    predicted: Predicted
    max_requests_per_s: NotRequired[float | None]
    likely_range: NotRequired[LikelyRange | None]
    bursts: NotRequired[Bursts | None]
    reuse: NotRequired[Reuse | None]
    worst_loss: NotRequired[WorstLoss | None]
    transition: NotRequired[Transition | None]
    solver: SolverSummary
    baselines: Mapping[str, Baseline]
    max_weight_share: float
    price: Price | None
    advice: Advice | None
    bottlenecks: tuple[Bottleneck, ...]
    notes: tuple[str, ...]


class _JointRecords(TypedDict):
    """Likewise, for a plan for several models."""

    objective: Literal["throughput", "cost"]
    idle: tuple[IdleCard, ...]
    solver: SolverSummary
    baselines: Mapping[str, JointBaseline]
    purchases: tuple[Purchase, ...]
    notes: tuple[str, ...]


_RECORDS, _JOINT_RECORDS = TypeAdapter(_Records), TypeAdapter(_JointRecords)
_CARD_IDS, _ENTRIES = TypeAdapter(frozenset[str]), TypeAdapter(list[dict[str, Any]])
_TAKEN = "cards_of_other_models"
Value = TypeVar("Value")


def plan_to_document(plan: AnyPlan) -> dict[str, Any]:
    if isinstance(plan, JointPlan):
        joint: Any = {name: getattr(plan, name) for name in _JointRecords.__annotations__}
        return {
            "format": JOINT_PLAN_FORMAT,
            "headroom": plan.headroom,
            "price_per_hour": plan.price_per_hour,
            "models": [plan_to_document(each) for each in plan.models],
            **_JOINT_RECORDS.dump_python(joint, mode="json"),
            "fleet": fleet_to_document(plan.fleet),
        }
    records: Any = {name: getattr(plan, name) for name in _Records.__annotations__}
    taken = {_TAKEN: sorted(plan.fleet.taken)} if plan.fleet.taken else {}
    return {
        "format": PLAN_FORMAT,
        "model": model_to_document(plan.model),
        "engine": plan.engine.name,
        "fleet": fleet_to_document(plan.fleet),
        **taken,
        **_RECORDS.dump_python(records, mode="json"),
        "draft_model": model_to_document(plan.draft_model) if plan.draft_model else None,
        "engine_profile": engine_to_document(plan.engine),
    }


def plan_to_json(plan: AnyPlan) -> str:
    return to_json(plan_to_document(plan), indent=2).decode() + "\n"


def plan_from_document(document: object) -> AnyPlan:
    """Read a plan from JSON data. Raises InputError unless it is one, and passes the checker."""
    if not isinstance(document, dict):
        raise InputError(_NOT_A_PLAN)
    if type(version := document.get("format")) is not int or version < 1 or "hosts" in document:
        raise InputError(_NOT_A_PLAN)
    if version > JOINT_PLAN_FORMAT:
        raise InputError(later_format("plan", version, JOINT_PLAN_FORMAT))
    return _joint_plan(document) if version == JOINT_PLAN_FORMAT else _plan(document)


def _plan(document: dict[str, Any]) -> Plan:
    _require_keys(document, "model", "fleet", "engine_profile")
    records = _validated(_RECORDS, document)
    taken = _validated(_CARD_IDS, document.get(_TAKEN, ()), _TAKEN)
    draft = document.get("draft_model")
    plan = Plan(
        model=model_from_document(document["model"]),
        engine=engine_from_document(document["engine_profile"]),
        fleet=replace(fleet_from_document(document["fleet"]), taken=taken),
        draft_model=model_from_document(draft) if draft else None,
        **records,
    )
    if document.get("engine") != plan.engine.name:
        raise InputError(f"'engine' must be '{plan.engine.name}', which the plan was made for.")
    _require_sound(faults(plan))
    return plan


def _joint_plan(document: dict[str, Any]) -> JointPlan:
    _require_keys(document, "models", "fleet")
    models = []
    for index, entry in enumerate(_validated(_ENTRIES, document["models"], "models")):
        try:
            models.append(_plan(entry))
        except InputError as error:
            raise InputError(f"models.{index}: {error}") from None
    fleet, records = fleet_from_document(document["fleet"]), _validated(_JOINT_RECORDS, document)
    plan = JointPlan(fleet=fleet, models=tuple(models), **records)
    _require_sound(joint_faults(plan))
    return plan


def _require_keys(document: Mapping[str, object], *keys: str) -> None:
    if missing := [key for key in keys if key not in document]:
        raise InputError(f"'{missing[0]}' is missing.")


def _validated(adapter: TypeAdapter[Value], data: object, *where: str) -> Value:
    try:
        return adapter.validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(map(str, (*where, *first["loc"])))
        raise InputError(f"{path}: {first['msg']}.") from None


def _require_sound(found: list[str]) -> None:
    if len(found) > _FAULTS_SHOWN:
        found[_FAULTS_SHOWN:] = [f"and {len(found) - _FAULTS_SHOWN} more"]
    if found:
        raise InputError("\n  ".join(["the plan is not valid:", *found]))


def load_model_plan(path: str | Path, name: str | None = None) -> Plan:
    """Read a plan file for one model's plan, which must be named if there are several."""
    return model_plan(load_plan(path), name)


def load_plan(path: str | Path) -> AnyPlan:
    """Read a plan file, and check it."""
    text = read_text(path)
    try:
        document = json.loads(text, parse_constant=_float, parse_float=_float, parse_int=_integer)
        return plan_from_document(document)
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith("{"):
            raise InputError(
                f"{path}: not a plan. For a fleet file, run `mixfleet plan` first."
            ) from None
        raise invalid_json(path, error) from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply to be a plan.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _float(text: str) -> float:
    if not isfinite(number := float(text)):
        raise InputError(f"{text:.20} is not a number that a plan can have.")
    return number


def _integer(text: str) -> int:
    _float(text)
    return int(text)


def is_plan_file(path: str | Path) -> bool:
    """Tell a plan from a fleet file, which may be JSON too but has no replicas or model."""
    text = read_text(path).lstrip()
    return text.startswith("{") and bool(_PLAN_KEYS.search(text))


def _is_saved_plan(text: str) -> bool:
    """Whether it has a plan's keys. It need not pass the checker to be replaced by a better one."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return False
    kinds = [{"model", "replicas", "engine_profile"}, {"models", "headroom"}]
    return isinstance(document, dict) and any(
        document.keys() >= {"format", "fleet", *keys} for keys in kinds
    )


PLAN_FILE = OutputKind("a plan", _is_saved_plan)


def save_plan(plan: AnyPlan, path: str | Path, *, force: bool = False) -> None:
    """Write a plan file atomically. Without `force`, it replaces no file but another plan."""
    OutputFile(Path(path), PLAN_FILE, force).write(plan_to_json(plan))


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
    found: dict[str, Any] = {"dtype": stored.dtype}
    if stored.lacks_mtp:
        found["lacks_mtp"] = True
    if not stored.layers:
        return found
    kinds: dict[tuple[tuple[str, int], ...], list[int]] = {}
    for index, sizes in enumerate(stored.layers):
        kinds.setdefault(tuple(sizes.items()), []).append(index)
    return {
        **found,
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
        lacks_mtp=fields.flag("lacks_mtp"),
    )
