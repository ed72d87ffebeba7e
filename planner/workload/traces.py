"""Request traces: Azure, BurstGPT, Mooncake, and any table whose columns say what they hold."""

import json
import logging
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from mixfleet.common.errors import InputError, invalid_json
from mixfleet.common.files import read_text
from mixfleet.common.tables import (
    TableColumn,
    csv_rows,
    plain_name,
    read_counts,
    read_times,
    without_remarks,
)
from mixfleet.planner.workload.workload import BLOCK_TOKENS

_MOST_ROWS = 0.9  # that must agree on the size of a block
# The headers that `serve --record-trace` writes, and that it wrote before it recorded prefixes.
RECORDED_HEADER = "timestamp_s,input_tokens,output_tokens,hash_ids\n"
LENGTHS_ONLY_HEADER = "timestamp_s,input_tokens,output_tokens\n"

# Matched against a column's `plain_name`.
_COUNT = "(tokens?(count)?|toks|len|length|size)"
_ROLES = {
    "input": re.compile(f"(n|num)?(input|prompt|context|request|prefill){_COUNT}|isl|tokensin"),
    "output": re.compile(
        f"(n|num)?(output|completion|generated|generation|response|decode){_COUNT}|osl|tokensout"
    ),
    "time": re.compile(
        "(time|timestamp|ts|datetime|created|createdat|arrivedat|(arrival|start|request)(time)?)"
        "(?P<unit>s|sec|seconds|ms|us|ns|days)?(utc)?"
    ),
    "date": re.compile("date(utc)?"),
    "blocks": re.compile("hashids"),
}
_MOONCAKE_NAMES = ["timestamp", "inputlength"]
_UNITS_S = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400}
_CLOCK_ALONE = re.compile(r"\d{1,2}:\d\d")
_COLUMNS_WANTED = (
    "A trace needs columns such as input_tokens and output_tokens, and may have a timestamp."
)

Row = tuple[int, dict[str, object]]  # its line, and its values by column name


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """One recorded request."""

    input_tokens: int
    output_tokens: int
    arrival_s: float = 0.0
    blocks: tuple[Hashable, ...] = ()  # equal ids are equal runs of BLOCK_TOKENS prompt tokens


@dataclass(frozen=True)
class Trace:
    """The requests of a trace file."""

    name: str
    requests: tuple[TraceRequest, ...]  # by arrival, the first at 0
    timed: bool  # false if the file gives lengths alone


def read_trace(path: str | Path) -> Trace:
    """Read CSV, JSON Lines or a JSON list. Rows of zero tokens are skipped, with a warning."""
    path = Path(path)
    text = without_remarks(_without_torn_row(path, read_text(path)))
    is_json = text.lstrip().startswith(("{", "["))
    rows = list(_json_rows(path, text) if is_json else _csv_rows(path, text))
    if not rows:
        raise InputError(f"{path}: the trace has no requests.")
    names = _names_by_role(rows[0][1], f"{path}:{rows[0][0]}")
    if missing := [role for role in ("input", "output") if role not in names]:
        raise InputError(f"{path}:{rows[0][0]}: no {missing[0]} length. {_COLUMNS_WANTED}")

    def column(role: str) -> TableColumn:
        cells = [(line, row.get(names[role])) for line, row in rows]
        texts = [(line, "" if value is None else str(value).strip()) for line, value in cells]
        return TableColumn(path, names[role], texts)

    inputs, outputs = read_counts(column("input")), read_counts(column("output"))
    stamps = _stamps(*(column(role) if role in names else None for role in ("date", "time")))
    ids = [_blocks(path, row, names["blocks"]) if "blocks" in names else () for row in rows]
    ids_a_block = _ids_a_block(path, ids, inputs, outputs)
    if ids_a_block > 1 and _is_like_mooncake(names):
        raise InputError(
            f"{path}: its times may be in milliseconds, as Mooncake's are, but its blocks are not "
            "Mooncake's. Rename the column to timestamp_s or timestamp_ms."
        )
    times = read_times(stamps, _time_unit_s(names)) if stamps else [0.0] * len(rows)
    kept = [index for index in range(len(rows)) if inputs[index] and outputs[index]]
    if not kept:
        raise InputError(f"{path}: every request in the trace has zero input or output tokens.")
    if skipped := len(rows) - len(kept):
        logging.getLogger(__name__).warning(
            f"{path}: skipped {skipped:,} of {len(rows):,} rows with zero input or output tokens."
        )
    kept.sort(key=times.__getitem__)
    requests = (
        TraceRequest(
            inputs[index],
            outputs[index],
            round(times[index] - times[kept[0]], 9),  # a tinier span would overflow a rate
            _joined(ids[index], ids_a_block),
        )
        for index in kept
    )
    return Trace(path.name, tuple(requests), timed=bool(stamps))


def _without_torn_row(path: Path, text: str) -> str:
    """Drop a recording's last row if it has no line end: 12.5,100,2 may be half of 12.5,100,256."""
    whole, line_end, torn = text.rpartition("\n")
    if not text.startswith((RECORDED_HEADER, LENGTHS_ONLY_HEADER)) or not torn.strip():
        return text
    logging.getLogger(__name__).warning(
        f"{path}: skipped the last row, which may be cut short. If it is whole, end its line."
    )
    return whole + line_end


def _names_by_role(names: Iterable[str], where: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        for role, pattern in _ROLES.items():
            if not pattern.fullmatch(plain_name(name)):
                continue
            if role in found:
                raise InputError(
                    f"{where}: both '{found[role]}' and '{name}' look like the {role} column. "
                    "Rename or remove one."
                )
            found[role] = name
    return found


def _stamps(date: TableColumn | None, time: TableColumn | None) -> TableColumn | None:
    """Return the arrival times, joining the date to them if it has a column of its own."""
    if not time:
        return date if date and ":" in date.cells[0][1] else None
    if not date or not _CLOCK_ALONE.match(time.cells[0][1]):
        return time
    pairs = zip(date.cells, time.cells, strict=True)
    return replace(time, cells=[(line, f"{day} {clock}") for (_, day), (line, clock) in pairs])


def _time_unit_s(names: dict[str, str]) -> float | None:
    """Return the unit of a numeric time stamp, if the columns' names give it."""
    if "time" not in names:
        return None
    match = _ROLES["time"].fullmatch(plain_name(names["time"]))
    if match and match["unit"]:
        return _UNITS_S[match["unit"]]
    return _UNITS_S["ms"] if _is_like_mooncake(names) else None


def _is_like_mooncake(names: dict[str, str]) -> bool:
    return [plain_name(names.get(role, "")) for role in ("time", "input")] == _MOONCAKE_NAMES


def _ids_a_block(
    path: Path, ids: Sequence[Sequence[Hashable]], inputs: Sequence[int], outputs: Sequence[int]
) -> int:
    """How many of a trace's ids stand for BLOCK_TOKENS tokens. Some engines hash smaller runs."""
    named = [
        (len(row), *lengths) for row, *lengths in zip(ids, inputs, outputs, strict=True) if row
    ]
    for times in (1 << power for power in range(BLOCK_TOKENS.bit_length())):
        size = BLOCK_TOKENS // times
        fitting = sum(count <= ceil((prompt + answer) / size) for count, prompt, answer in named)
        if fitting < _MOST_ROWS * len(named):
            continue
        covering = sum(count >= prompt // size for count, prompt, _ in named)
        if times == 1 or covering >= _MOST_ROWS * len(named):
            return times
        break
    raise InputError(
        f"{path}: its rows have more hash_ids than blocks of {BLOCK_TOKENS} tokens, and no smaller "
        "power of two suits them either. Give an id for each block of a prompt."
    )


def _joined(ids: tuple[Hashable, ...], ids_a_block: int) -> tuple[Hashable, ...]:
    """An id for each whole block. What is left over counts as shared with nothing."""
    if ids_a_block == 1:
        return ids
    return tuple(
        ids[end - ids_a_block : end] for end in range(ids_a_block, len(ids) + 1, ids_a_block)
    )


def _blocks(path: Path, row: Row, name: str) -> tuple[Hashable, ...]:
    line, value = row[0], row[1].get(name) or []
    try:
        ids = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        ids = None
    if not isinstance(ids, list) or not all(isinstance(each, int | float | str) for each in ids):
        raise InputError(f"{path}:{line}: {name} must be a list of numbers or strings.")
    return tuple(ids)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Read JSON objects, one after another or in a list. OpenAI's `usage` is flattened."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    line, start, end = 1, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise invalid_json(path, error) from None
        except (ValueError, RecursionError):
            raise InputError(f"{path}:{line}: a value is too long or too deeply nested.") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}:{line}: each request must be a JSON object.")
        usage = record.get("usage")
        yield line, record | usage if isinstance(usage, dict) else record


def _csv_rows(path: Path, text: str) -> Iterator[Row]:
    def is_header(names: list[str], where: str) -> bool:
        return _names_by_role(names, where).keys() >= {"input", "output"}

    rows = csv_rows(path, text, is_header, _COLUMNS_WANTED)
    _, header = next(rows)
    return ((line, dict(zip(header, cells, strict=True))) for line, cells in rows)
