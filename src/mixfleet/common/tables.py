"""Reads tables as people and spreadsheets save them: their rows, numbers and times.

A table may have any delimiter, and titles above its header.

One value such as 1.250 or 01/02/2024 can be read in two ways, so a column is read whole, in each
convention. It is ambiguous only if two conventions fit every row and disagree.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path

from dateutil import parser

from mixfleet.common.errors import InputError

MAX_TITLE_ROWS = 50
_REMARK = re.compile(r"^(```|//|# ).*", re.MULTILINE)  # "#DIV/0!" is a value, and gets an error
_ONE_COLUMN = "\x1f"  # a delimiter that no text has

HeaderTest = Callable[[list[str], str], bool]

MAX_TOKENS = 100_000_000

_NUMBERS = {
    decimal: re.compile(
        rf"\+?(\d*|[1-9]\d{{0,2}}([{group}\s'\u2019_]\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}
_EPOCH = datetime(1970, 1, 1)
_CLOCK = re.compile(r"(?<![\d:])\d{1,2}:\d\d(?P<seconds>:[0-6]\d([.,]\d+)?)?")
# A weekday, and the first dot of P.M., which dateutil does not always take.
_NEEDLESS = re.compile(r"^(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=[AP])\.(?=M\b)")
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)[-./ ]+(\d\d?)[-./ ]+(\d\d){1,2}(?![\d:])")
# Spellings that dateutil lacks or misreads, rewritten as a date, a clock with colons, and any zone.
_RESPELLINGS = {
    re.compile(spelling): usual
    for spelling, usual in {
        r"^((?:19|20)\d{6})(\d\d)(\d\d)(\d\d)(\d{3})$": r"\1 \2:\3:\4.\5",
        r"^((?:19|20)\d{6})[T _-]?(\d\d)(\d\d)(\d\d)(?!\d)": r"\1 \2:\3:\4",  # ISO's basic form
        r"^((?:19|20)\d{6})[T _-]?(\d\d)(\d\d)$": r"\1 \2:\3",
        r"^\[?(\d+/\w+/\d{4}):([^]]+)\]?$": r"\1 \2",  # a web server's log
        r"^(.*)(?:UTC|GMT)(?=[-+])": r"\1",  # dateutil takes GMT+1 for an hour behind
    }.items()
}
_ZONE_NAME = re.compile(r":.*[\dmM] ([A-Z]{2,4}T)\b")
_ROUNDED = re.compile(r"\d[.,]\d{1,5}E\+(09|1\d)")  # Unix time in a spreadsheet's General format
_SERIAL_DAYS = (36_526, 73_051)  # a spreadsheet's numbers for the years 2000 and 2100

Reader = Callable[[str], float]  # raises ValueError


@dataclass(frozen=True)
class TableColumn:
    """One column of a file, as text."""

    path: Path
    name: str
    cells: list[tuple[int, str]]  # line and text

    def error(self, row: int, problem: str) -> InputError:
        line, text = self.cells[row]
        shown = f"'{text[:40]}'" if text else "empty"
        return InputError(f"{self.path}:{line}: {self.name} is {shown}, {problem}")


def without_remarks(text: str) -> str:
    """Replace comments and Markdown fences by empty lines."""
    return _REMARK.sub("", text)


def plain_name(name: str) -> str:
    """Return a column's name in lower case, without spaces or punctuation."""
    return re.sub("[^a-z0-9]", "", name.casefold())


def csv_rows(
    path: Path, text: str, is_header: HeaderTest, wanted: str, *, prose: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and then each row, with its line, and as many cells as the header has.

    `is_header` gets a row's cells and its file:line. `wanted` says what a header must name,
    should no row be one. In `prose` no line is a remark, and a stray quote is an error.
    """
    lines = io.StringIO(text if prose else without_remarks(text)).readlines()
    skipped, delimiter = _find_header(path, lines, is_header, wanted)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=prose)
    try:
        header = [name.strip() for name in next(reader)]
        yield skipped + 1, header
        for cells in reader:
            line, cells = skipped + reader.line_num, [cell.strip() for cell in cells]
            if not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}:{line}: {len(cells)} values under {len(header)} column names. "
                    f"Put quotes round any value that contains {delimiter!r}."
                )
            yield line, (cells + [""] * len(header))[: len(header)]
    except csv.Error as error:
        raise InputError(f"{path}:{skipped + reader.line_num}: {error}.") from None


def read_numbers(column: TableColumn, *, whole: bool) -> list[float]:
    """Read numbers above zero, with a decimal point or a decimal comma throughout."""

    def read(text: str, decimal: str) -> float:
        number = parse_number(text, decimal)
        if number <= 0 or (whole and not number.is_integer()):
            raise ValueError(text)
        return number

    # Fractions are usual in measurements, so 1.250 is one, unless there are commas too.
    marks = ".," if whole or any("," in text for _, text in column.cells) else "."
    readers = [partial(read, decimal=mark) for mark in marks]
    kind = "whole number" if whole else "number"
    readings = possible_readings(column, readers, f"not a {kind} above zero.")
    return agreed_reading(column, readings, "Use a decimal point, and no thousands separator.")


def _find_header(
    path: Path, lines: list[str], is_header: HeaderTest, wanted: str
) -> tuple[int, str]:
    for index, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in [mark for mark in ",;\t|" if mark in line] or [_ONE_COLUMN]:
            if is_header(line.strip().split(delimiter), f"{path}:{index + 1}"):
                return index, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    found = f"It begins '{first[:80]}'." if first else "It is empty."
    raise InputError(f"{path}: no row names the columns. {found} {wanted}")


def read_counts(column: TableColumn) -> list[int]:
    """Read counts of tokens, which may be zero and have thousands separators."""
    readers = [partial(_count, decimal=mark) for mark in ".,"]
    readings = possible_readings(
        column, readers, f"not a count of tokens from 0 to {MAX_TOKENS:,}."
    )
    return [
        int(value) for value in agreed_reading(column, readings, "Write it without separators.")
    ]


def read_times(column: TableColumn, unit_s: float | None) -> list[float]:
    """Read times as seconds from any origin. A number of no unit is seconds, or Unix time."""
    first = column.cells[0][1]
    if not any(pattern.fullmatch(first) for pattern in _NUMBERS.values()):
        return _read_moments(column)
    if _respelled(first) != first:  # digits alone, such as 20240531181546
        with suppress(InputError):
            return _read_moments(column)
    if all(_ROUNDED.fullmatch(text) for _, text in column.cells):
        raise column.error(0, "which has lost its last digits. Save the column as whole numbers.")
    # Fractions are usual in times, so 1.250 is one, unless there are commas too.
    marks = ".," if any("," in text for _, text in column.cells) else "."
    readers = [partial(parse_number, decimal=mark) for mark in marks]
    readings = possible_readings(column, readers, "not a time of zero or more.")
    stamps = agreed_reading(column, readings, "Use a decimal point, and no thousands separator.")
    if not unit_s and _could_be_days(stamps):
        raise column.error(
            0, "which could be seconds or a spreadsheet's days. Call it time_s or time_days."
        )
    unit_s = unit_s or _unix_unit_s(min(stamps))
    return [stamp * unit_s for stamp in stamps]


def _read_moments(column: TableColumn) -> list[float]:
    # A zone's name is not enough to tell its offset, but one that every row shares moves no gap.
    zone = named[1] if (named := _ZONE_NAME.search(column.cells[0][1])) else ""
    if not all(zone in text for _, text in column.cells):
        zone = ""
    readers = [partial(_moment_s, day_first=each, zone=zone) for each in (True, False)]
    readings = possible_readings(
        column, readers, "not seconds or a time such as 2024-05-31 18:15:46."
    )
    # Only gaps matter, so the order of day and month does not within one day.
    gaps = [[round(stamp - stamps[0], 6) for stamp in stamps] for stamps in readings]
    return agreed_reading(column, gaps, "Write dates as 2024-05-31.")


def possible_readings(
    column: TableColumn, readers: Iterable[Reader], problem: str
) -> list[list[float]]:
    """Read the column in each convention that fits, or blame the row that stops the best one."""
    readings = []
    for reader in readers:
        values: list[float] = []
        readings.append(values)
        try:
            values.extend(reader(text) for _, text in column.cells)
        except ValueError:
            continue
    if whole := [values for values in readings if len(values) == len(column.cells)]:
        return whole
    raise column.error(max(map(len, readings)), problem)


def agreed_reading(column: TableColumn, readings: list[list[float]], advice: str) -> list[float]:
    """Return the values on which the readings agree. If they differ, the column is ambiguous."""
    for row, (one, other) in enumerate(zip(readings[0], readings[-1], strict=True)):
        if one != other:
            raise column.error(row, f"which can be read in two ways. {advice}")
    return readings[0]


def parse_number(text: str, decimal: str) -> float:
    """Read a number of zero or more with this decimal mark, or raise ValueError."""
    if not text.isdecimal():
        if not _NUMBERS[decimal].fullmatch(text):
            raise ValueError(text)
        text = re.sub(rf"[^\d{decimal}eE-]", "", text).replace(decimal, ".")
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _count(text: str, decimal: str) -> float:
    value = parse_number(text, decimal)
    if not value.is_integer() or value > MAX_TOKENS:
        raise ValueError(text)
    return value


def _unix_unit_s(stamp: float) -> float:
    """Tell a Unix time's unit by its size: 1e11 is 1973 in milliseconds, and 5138 in seconds."""
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if stamp * unit >= 1e8), 1.0)


def _could_be_days(stamps: list[float]) -> bool:
    first, last = min(stamps), max(stamps)
    within_a_year = _SERIAL_DAYS[0] <= first < last <= min(first + 366, _SERIAL_DAYS[1])
    return within_a_year and not all(stamp.is_integer() for stamp in stamps)


def _respelled(text: str) -> str:
    for spelling, usual in _RESPELLINGS.items():
        if match := spelling.match(text):
            return match.expand(usual) + text[match.end() :]
    return text


def _moment_s(text: str, day_first: bool, zone: str) -> float:
    """Read a time as seconds since 1970. dateutil is slow, so it reads each minute only once."""
    if not (clock := _CLOCK.search(text := _respelled(text))):
        raise ValueError(text)
    seconds = clock["seconds"] or ""
    minute = text[: clock.end() - len(seconds)] + text[clock.end() :]
    return _minute_s(minute, day_first, zone) + float(seconds[1:].replace(",", ".") or 0)


@lru_cache(maxsize=2**16)
def _minute_s(text: str, day_first: bool, zone: str) -> float:
    def offset_s(name: str | None, offset: int | None) -> int:
        if offset is None and name not in (None, zone):
            raise ValueError(text)
        return offset or 0

    text = _NEEDLESS.sub("", text.upper())
    numbers = _DAY_AND_MONTH.search(text)
    try:
        moment = parser.parse(
            text, default=_EPOCH, dayfirst=day_first and bool(numbers), tzinfos=offset_s
        )
    except ArithmeticError:
        raise ValueError(text) from None
    # dateutil swaps a day and a month that do not fit, and takes a missing year from the default.
    swapped = numbers and moment.month != int(numbers[2 if day_first else 1])
    if swapped or (moment.year == _EPOCH.year and moment.date() != _EPOCH.date()):
        raise ValueError(text)
    return moment.timestamp()
