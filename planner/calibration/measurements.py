"""Reads a table of measured speeds."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.files import read_text
from mixfleet.common.tables import TableColumn, csv_rows, plain_name, read_numbers
from mixfleet.hardware_profiles.cards import card_type, with_threads
from mixfleet.planner.estimate.options import EstimateOptions
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.sources import load_model

FIGURES = ("ttft_ms", "itl_ms", "output_tokens_per_s")

_FIGURE_RANGE = (1e-6, 1e12)
_TOKEN_COUNTS = ("input_tokens", "output_tokens", "max_context", "max_batch_tokens")
_COUNTS = ("tp", "pp", "hosts", "concurrency", *_TOKEN_COUNTS)
_SETTINGS = (*_COUNTS, "link", "p2p", "network", "weights", "kv", "memory_utilization")
_LINKS = ("link", "interconnect", "p2p", "network")
_WORDS = ("dataset", "engine", "model", "config", "card", "mode", *_LINKS, "weights", "kv")
_ALIASES = {"weight_dtype": "weights", "kv_dtype": "kv", "gpu": "card"}
_DESCRIPTIVE = ("engine_version", "kv_limited", "quality", "source", "source_url", "note", "notes")
_MODES = ("static_batch", "fixed_concurrency", "max_throughput")
_BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_WANTED = (
    f"Measurements need model, card, input_tokens, output_tokens, and any of {', '.join(FIGURES)}."
)


@dataclass(frozen=True)
class Measurement:
    """One row: a deployment with its load, and the figures that were measured."""

    origin: str  # file:line
    engine: str | None
    options: EstimateOptions
    figures: Mapping[str, float]  # those of FIGURES that were measured
    dataset: str | None = None  # names the rows that one rig or one publisher gave

    @property
    def card(self) -> str:
        return self.options.card.name

    def under_load(self, figure: str) -> bool:
        """Whether this is a TTFT that includes queueing."""
        return figure == "ttft_ms" and not self.options.static and self.options.concurrency != 1


def read_measurements(path: str | Path, text: str | None = None) -> list[Measurement]:
    """Read a table. `text` is the file's, if that has been read already."""
    path = Path(path)
    text = read_text(path) if text is None else text
    (header_line, header), *rows = csv_rows(path, text, _is_header, _WANTED)
    places = _places(header, f"{path}:{header_line}")
    if not rows:
        raise InputError(f"{path}: there are no measurements below the column names.")
    values: dict[int, dict[str, Any]] = {line: {} for line, _ in rows}
    for name, place in places.items():
        cells = [(line, row[place]) for line, row in rows if row[place].casefold() not in _BLANKS]
        column = TableColumn(path, header[place], cells)
        for (line, _), value in zip(cells, _read_column(name, column), strict=True):
            values[line][name] = value
    model_named = cache(lambda name: find_model(name, path.parent))
    measurements = []
    for line, row in values.items():
        try:
            measurements.append(measurement_of(f"{path}:{line}", row, model_named))
        except InputError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    return measurements


def _plain(name: str) -> str:
    return plain_name(name.casefold().replace("/s", "per_s"))


_NAMES = {
    _plain(name): name for name in (*_WORDS, *_SETTINGS, *FIGURES, "threads", "power_limit_w")
}
_NAMES |= {_plain(alias): name for alias, name in _ALIASES.items()}


def _is_header(cells: list[str], _where: str) -> bool:
    return sum(_plain(cell) in _NAMES for cell in cells) >= 2


def _places(header: list[str], where: str) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, typed in enumerate(header):
        if (name := _NAMES.get(_plain(typed))) in places:
            raise InputError(f"{where}: two columns give the {name}. Rename or remove one.")
        if name:
            places[name] = place
        elif typed and _plain(typed) not in map(_plain, _DESCRIPTIVE):
            hint = suggestion(typed, _NAMES.values())
            logging.getLogger(__name__).warning(f"{where}: ignored the column '{typed}'. {hint}")
    _require(places, f"{where}: no column gives")
    return places


def _require(given: Mapping[str, object], complaint: str) -> None:
    for names in (("model", "config"), ("card",), ("input_tokens",), ("output_tokens",), FIGURES):
        if not any(name in given for name in names):
            raise InputError(f"{complaint} {' or '.join(names)}. {_WANTED}")


def _read_column(name: str, column: TableColumn) -> list[Any]:
    if name in _WORDS:
        return [text for _, text in column.cells]
    whole = name in (*_COUNTS, "threads")
    return [int(number) if whole else number for number in read_numbers(column, whole=whole)]


def measurement_of(
    origin: str, row: dict[str, Any], model_named: Callable[[str], Model]
) -> Measurement:
    """Make a measurement from a row's values, by the names of their columns."""
    _require(row, "this row has no")
    settings = {name: row[name] for name in _SETTINGS if name in row}
    if "interconnect" in row:
        settings.setdefault("link", row["interconnect"])
    unknown = [name for name, value in settings.items() if str(value).casefold() == "unknown"]
    settings = {name: value for name, value in settings.items() if name not in unknown}
    if "kv" in unknown and settings.get("weights", "").casefold() == "fp8":
        settings["kv"] = "fp8"  # as published benchmarks of fp8 weights nearly always have it
    if "p2p" in settings:
        settings["p2p"] = _flag("p2p", settings["p2p"])
    mode = _mode(row)
    if mode == "max_throughput":
        settings.pop("concurrency", None)
    card = card_type(row["card"])
    if "threads" in row and card.device == "cpu":
        card = with_threads(card, row["threads"])
    if "power_limit_w" in row:
        card = replace(card, power_limit_w=row["power_limit_w"])
    model = model_named(row.get("config") or row["model"])
    options = EstimateOptions(model=model, card=card, static=mode == "static_batch", **settings)
    figures = {name: row[name] for name in FIGURES if name in row}
    least, most = _FIGURE_RANGE
    for name, figure in figures.items():
        if not least <= figure <= most:
            raise InputError(
                f"{name} is {figure:g}, and must be from {least:g} to {most:g}. Check its unit."
            )
    return Measurement(origin, row.get("engine"), options, figures, row.get("dataset"))


def _flag(name: str, typed: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(typed)
    except ValidationError:
        raise InputError(f"{name} is '{typed}', and must be true or false.") from None


def _mode(row: dict[str, Any]) -> str | None:
    if "mode" not in row:
        return None
    mode = next((mode for mode in _MODES if _plain(mode) == _plain(row["mode"])), None)
    if mode is None:
        raise InputError(f"unknown mode '{row['mode']}'. {suggestion(row['mode'], _MODES)}")
    if mode != "max_throughput" and "concurrency" not in row:
        raise InputError(f"the mode {mode} needs a concurrency.")
    return mode


def find_model(name: str, folder: Path) -> Model:
    """Load a model from beside the table, a `models` folder there or one up, or any source."""
    places = (folder, folder / "models", folder.resolve().parent / "models")
    with suppress(OSError):  # a name too long for a path
        name = next((str(place / name) for place in places if (place / name).exists()), name)
    return load_model(name)
