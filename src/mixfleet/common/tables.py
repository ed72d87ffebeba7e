"""Numbers and times as people and spreadsheets spell them.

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

from mixfleet.common.errors import InputError

# Tables as people and spreadsheets save them: any delimiter, below any titles.

MAX_TITLE_ROWS = 50
_REMARK = re.compile(r"^(```|//|# ).*", re.MULTILINE)  # "#DIV/0!" is a value, and gets an error
_ONE_COLUMN = "\x1f"  # a delimiter that no text has

HeaderTest = Callable[[list[str], str], bool]


def without_remarks(text: str) -> str:
    """Comments and Markdown fences become empty lines."""
    return _REMARK.sub("", text)


def plain_name(name: str) -> str:
    """A column's name in lower case, without spaces or punctuation."""
    return re.sub("[^a-z0-9]", "", name.casefold())


def csv_rows(
    path: Path, text: str, is_header: HeaderTest, wanted: str, *, prose: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The header and then each row, with its line, and as many cells as the header has.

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


def read_numbers(column: "TableColumn", *, whole: bool) -> list[float]:
    """Numbers above zero, with a decimal point or a decimal comma throughout."""

    def read(text: str, decimal: str) -> float:
        number = parse_number(text, decimal)
        if number <= 0 or (whole and not number.is_integer()):
            raise ValueError(text)
        return number

    # Fractions are usual in measurements, so 1.250 is one, unless there are commas too.
    marks = ".," if whole or any("," in text for _, text in column.cells) else "."
    readers = [partial(read, decimal=mark) for mark in marks]
    readings = possible_readings(column, readers, f"not a {'whole ' * whole}number above zero.")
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


MAX_TOKENS = 100_000_000

_NUMBERS = {
    decimal: re.compile(
        rf"\+?(\d*|[1-9]\d{{0,2}}([{group}\s'\u2019_]\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}
_CLOCK = re.compile(
    r"(?P<date>.*?)[\sT,]*(?<![\d:])(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)"
    r"(:(?P<second>[0-6]\d([.,]\d+)?))?\s*((?P<half>[ap])\.?m\.?)?"
    r"\s*(Z|UTC|GMT)?((?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?",
    re.IGNORECASE,
)
_PLAIN_DATES = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST = (*_PLAIN_DATES, "%d %m %Y", "%d %m %y")
_MONTH_FIRST = (*_PLAIN_DATES, "%m %d %Y", "%m %d %y")
# Spellings that are rewritten as a date, a space, a clock with colons, and any zone.
_RESPELLINGS = {
    re.compile(spelling): usual
    for spelling, usual in {
        r"^((?:19|20)\d{6})(\d\d)(\d\d)(\d\d)(\d{3})$": r"\1 \2:\3:\4.\5",
        r"^((?:19|20)\d{6})[T _-]?(\d\d)(\d\d)(\d\d)(?!\d)": r"\1 \2:\3:\4",  # ISO's basic form
        r"^((?:19|20)\d{6})[T _-]?(\d\d)(\d\d)$": r"\1 \2:\3",
        r"^\[?(\d+/\w+/\d{4}):([^]]+)\]?$": r"\1 \2",  # a web server's log
        r"^(\D+\d+) (\d+:[\d:.]+(?: [A-Z]+)?) (\d{4})$": r"\1 \3 \2",  # ctime, and `date`
    }.items()
}
_ZONE_NAME = re.compile(r"(?<=[\dmM] )[A-Z]{2,4}T$")
_ROUNDED = re.compile(r"\d[.,]\d{1,5}E\+(09|1\d)")  # Unix time in a spreadsheet's General format
_SERIAL_DAYS = (36_526, 73_051)  # a spreadsheet's numbers for the years 2000 and 2100

Reader = Callable[[str], float]  # raises ValueError


@dataclass(frozen=True)
class TableColumn:
    path: Path
    name: str
    cells: list[tuple[int, str]]  # line and text

    def error(self, row: int, problem: str) -> InputError:
        line, text = self.cells[row]
        shown = f"'{text[:40]}'" if text else "empty"
        return InputError(f"{self.path}:{line}: {self.name} is {shown}, {problem}")


def read_counts(column: TableColumn) -> list[int]:
    readers = [partial(_count, decimal=mark) for mark in ".,"]
    readings = possible_readings(
        column, readers, f"not a count of tokens from 0 to {MAX_TOKENS:,}."
    )
    return [
        int(value) for value in agreed_reading(column, readings, "Write it without separators.")
    ]


def read_times(column: TableColumn, unit_s: float | None) -> list[float]:
    """Seconds from any origin. Numbers of no stated unit are seconds, or Unix time by size."""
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
    zone = named[0] if (named := _ZONE_NAME.search(_respelled(column.cells[0][1]))) else ""
    if not all(zone in text for _, text in column.cells):
        zone = ""
    readers = [partial(_moment_s, formats=each, zone=zone) for each in (_DAY_FIRST, _MONTH_FIRST)]
    readings = possible_readings(
        column, readers, "not seconds or a time such as 2024-05-31 18:15:46."
    )
    # Only gaps matter, so the order of day and month does not within one day.
    gaps = [[round(stamp - stamps[0], 6) for stamp in stamps] for stamps in readings]
    return agreed_reading(column, gaps, "Write dates as 2024-05-31.")


def possible_readings(
    column: TableColumn, readers: Iterable[Reader], problem: str
) -> list[list[float]]:
    """The column in each convention that fits. If none does, blame the row that stops the best."""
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
    for row, (one, other) in enumerate(zip(readings[0], readings[-1], strict=True)):
        if one != other:
            raise column.error(row, f"which can be read in two ways. {advice}")
    return readings[0]


def parse_number(text: str, decimal: str) -> float:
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
    """1e11 is 1973 in milliseconds and the year 5138 in seconds, so size tells them apart."""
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


def _moment_s(text: str, formats: tuple[str, ...], zone: str) -> float:
    clock = _CLOCK.fullmatch(_respelled(text).removesuffix(zone))
    if not clock or (hour := int(clock["hour"])) > 23:
        raise ValueError(text)
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] in "pP" else 0)
    minutes = 60 * hour + int(clock["minute"])
    if clock["sign"]:
        ahead = 60 * int(clock["zone_hour"]) + int(clock["zone_minute"] or 0)
        minutes -= ahead if clock["sign"] == "+" else -ahead
    seconds = float((clock["second"] or "0").replace(",", "."))
    return 86400 * _day(clock["date"], formats) + 60 * minutes + seconds


@lru_cache(maxsize=1024)
def _day(text: str, formats: tuple[str, ...]) -> int:
    """Days since 1970; 0 for a time with no date."""
    if not text:
        return 0
    text = re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)| at$", "", text)
    words = " ".join(re.findall(r"\w+", text))
    for spelling in formats:
        try:
            return (datetime.strptime(words, spelling) - datetime(1970, 1, 1)).days
        except ValueError:
            continue
    raise ValueError(text)
