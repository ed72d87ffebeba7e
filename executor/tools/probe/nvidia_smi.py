"""Reads one host from saved `nvidia-smi` output of any kind, in one file or in several."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations, takewhile
from pathlib import Path
from xml.etree import ElementTree

from mixfleet.common.errors import InputError
from mixfleet.common.files import read_text
from mixfleet.common.units import parse_bytes
from mixfleet.executor.tools.probe.findings import CUT, PCIE_PATHS, SELF, Found, HostFindings, Paths
from mixfleet.hardware_profiles.cards import SLICE_SHARE
from mixfleet.hardware_profiles.fleet_file.hosts import MAX_CARDS_PER_HOST

_UNSAID = re.compile(r"(?i)|\[.*\]|n/a|not supported|unknown error")


@dataclass(frozen=True)
class SmiReading:
    """What one output of nvidia-smi says."""

    cards: Mapping[int, Found]  # by the index that nvidia-smi gives each
    paths: Paths | None = None
    p2p: Mapping[tuple[int, int], bool] = field(default_factory=dict)


def indexed(cards: list[tuple[int, Found]], where: str) -> SmiReading:
    """Gather cards by index. One may come again, as in a log, but no other may take its index."""
    first: dict[int, Found] = {}
    for index, card in cards:
        known = first.setdefault(index, card)
        if (known.name, known.uuid) != (card.name, card.uuid):
            raise InputError(
                f"{where}: two cards are GPU {index}. Give one host's output at a time."
            )
    if len(first) > MAX_CARDS_PER_HOST:
        raise InputError(f"{where}: a host may have at most {MAX_CARDS_PER_HOST:,} cards.")
    return SmiReading(first)


def said(text: str | None) -> str | None:
    """Return a value's text, or None for "N/A", "[Not Supported]" and their like."""
    text = " ".join((text or "").split())
    return None if _UNSAID.fullmatch(text) else text


def size(text: str | None) -> int | None:
    """Read a size. One with no unit, as `--format=nounits` gives, is in MiB."""
    if not (text := said(text)):
        return None
    if re.fullmatch(r"[0-9]{1,3}([, ][0-9]{3})+( ?MiB)?", text):
        text = re.sub("[, ]", "", text)
    if re.fullmatch(r"[0-9]+[.,][0-9]{3}( ?MiB)?", text):
        raise InputError(f"'{text}' is not a whole number of MiB. Drop the separator.")
    return parse_bytes(f"{text} MiB" if text[-1].isdigit() else text)


def whole(text: str | None) -> int | None:
    """Read a whole number, as in "4", or "16x" for lanes."""
    if not (text := said(text)):
        return None
    if not (match := re.fullmatch(r"([0-9]{1,4})(x|\.0+)?", text)):
        raise InputError(f"'{text}' is not a whole number.")
    return int(match[1])


def watts(text: str | None) -> float | None:
    if not (text := said(text)):
        return None
    if not (match := re.fullmatch(r"([0-9]{1,4})(?:[.,][0-9]{1,2})? ?W?", text)):
        raise InputError(f"'{text}' is not a power in watts.")
    return float(match[1]) or None


def enabled(text: str | None) -> bool | None:
    return text.casefold() == "enabled" if (text := said(text)) else None


_CARD = re.compile(r"GPU\s+([0-9]{1,4}):\s+(\S.*?)(?:\s+\(UUID:\s*(\S+)\s*\).*)?")
_SLICE = re.compile(r"MIG\s+\S*?\.([0-9]{1,4})gb\S*\s+Device\s.*")


def read_listing(text: str, where: str) -> SmiReading | None:
    """Read `nvidia-smi -L`: a line for each card, and under it one for each of its MIG slices."""
    cards: list[tuple[int, Found]] = []
    for line in map(str.strip, text.splitlines()):
        if match := _CARD.fullmatch(line):
            cards.append((int(match[1]), Found(name=" ".join(match[2].split()), uuid=match[3])))
        elif cards and (match := _SLICE.fullmatch(line)):
            index, card = cards[-1]
            slices = (*(card.mig_slices_bytes or ()), int(int(match[1]) * 2**30 * SLICE_SHARE))
            cards[-1] = index, replace(card, mig=True, mig_slices_bytes=slices)
    return indexed(cards, where) if cards else None


# The table is matched with its white space folded, since pasting changes its columns and lines.
_TABLE_CARD = re.compile(
    r"\| ?([0-9]{1,4}) ([^|]{1,80}?) ?(?:On|Off|TCC|WDDM|MCDM|N/A) ?\| ?"
    r"(?:[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-9]|N/A)"
)
_TABLE_STATE = re.compile(
    r"\| ?(?P<fan>[^| ]{1,8}) [^|]{0,40}/ ?(?:(?P<cap>[0-9]{1,4}) ?W|N/A|ERR!) ?\| ?"
    r"(?:(?P<used>[0-9]{1,9} ?MiB) ?/ ?(?P<total>[0-9]{1,9} ?MiB)|[A-Z][^|0-9]{1,40}) ?\|"
)
_TABLE_SLICE = re.compile(
    r"\| ?([0-9]{1,4})(?: [0-9]{1,4}){3} ?\| ?[0-9]{1,9}MiB ?/ ?([0-9]{1,9}MiB)"
)


def read_table(text: str, where: str) -> SmiReading | None:
    """Read the table that plain `nvidia-smi` prints, in the layout of any driver."""
    text = " ".join(text.replace("\N{HORIZONTAL ELLIPSIS}", CUT).split())
    _, *parts = _TABLE_CARD.split(text)
    if parts and len(_TABLE_STATE.findall(text)) > len(parts) // 3:
        raise InputError(f"{where}: the table lacks the row with a GPU's name. Give all of it.")
    slices = _TABLE_SLICE.findall(text)
    cards = []
    for index, name, rest in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        own = rest.partition("+-")[0]
        if not (state := _TABLE_STATE.search(own)):
            raise InputError(
                f"{where}: the table lacks the row with GPU {index}'s memory. Give all of it."
            )
        sizes = tuple(size(total) or 0 for gpu, total in slices if gpu == index)
        found = Found(
            name=name.strip(),
            total_bytes=size(state["total"]),
            used_bytes=size(state["used"]),
            power_limit_w=watts(state["cap"]),
            has_fan=state["fan"] != "N/A",
            mig=True if "Enabled" in own else None,
            mig_slices_bytes=sizes or None,
        )
        cards.append((int(index), found))
    indices = {index for index, _ in cards}
    if missing := set(range(len(indices))) - indices:
        raise InputError(f"{where}: the table lacks GPU {min(missing)}. Give all of it.")
    return indexed(cards, where) if cards else None


_GPU = re.compile("GPU([0-9]{1,4})")
_PATH = re.compile("|".join([SELF, "NV[1-9][0-9]?", "SOC", *PCIE_PATHS]))
_OLD_NAMES = {"SOC": "SYS"}


def read_matrix(text: str, where: str) -> SmiReading | None:
    """Read `nvidia-smi topo -m` word by word, since pasting changes its tabs and columns."""
    lines = [line for line in text.splitlines() if _GPU.fullmatch((line.split() or [""])[0])]
    rows = [line for line in lines if _PATH.fullmatch([*line.split(), ""][1])]
    if not rows:
        return None
    header = next((line for line in lines if line not in rows), "")
    names = [row.split()[0] for row in rows]
    columns = list(takewhile(_GPU.fullmatch, header.split())) or names
    if columns != names:
        raise InputError(
            f"{where}: the topology has columns for {len(columns)} GPUs, but {len(rows)} rows. "
            "Give the whole of one host's output."
        )
    paths = tuple(_paths(row, index, len(rows), where) for index, row in enumerate(rows))
    for one, other in combinations(range(len(rows)), 2):
        if paths[one][other] != paths[other][one]:
            raise InputError(
                f"{where}: {names[one]} and {names[other]} are joined by {paths[one][other]} "
                f"in one row, and by {paths[other][one]} in the other."
            )
    cards = {
        int(name.removeprefix("GPU")): Found(numa_node=_numa_node(row, header))
        for name, row in zip(names, rows, strict=True)
    }
    return SmiReading(cards, paths)


def _paths(row: str, index: int, count: int, where: str) -> tuple[str, ...]:
    name, *cells = row.split()
    paths = list(takewhile(_PATH.fullmatch, cells))[:count]
    if len(paths) < count:
        found = f"'{cells[len(paths)]}'" if len(cells) > len(paths) else "nothing"
        raise InputError(f"{where}: {name}'s row has {found} in column {len(paths)} of the GPUs.")
    if [column for column, path in enumerate(paths) if path == SELF] != [index]:
        raise InputError(f"{where}: {name}'s row needs an X in its own column, and in no other.")
    return tuple(_OLD_NAMES.get(path, path) for path in paths)


def _numa_node(row: str, header: str) -> str | None:
    """Read the NUMA column from the row's end, as the list of cores before it may be empty."""
    affinities = [cell for cell in row.split()[1:] if not _PATH.fullmatch(cell)]
    if "GPU NUMA ID" in " ".join(header.split()):
        affinities = affinities[:-1]
    known = "NUMA" in header and affinities and affinities[-1] != "N/A"
    return affinities[-1] if known else None


_P2P_CELLS = {SELF, "OK", "CNS", "GNS", "TNS", "NS", "DR", "U"}
_P2P_COMMAND = re.compile(r"topo\s+-p2p\s+([a-z]+)")


def take_p2p(text: str, where: str) -> tuple[list[SmiReading], str]:
    """Read each matrix of `nvidia-smi topo -p2p r`. Also return the text without them."""
    lines, readings, asked = text.splitlines(), [], "r"
    for start, line in enumerate(lines):
        if command := _P2P_COMMAND.search(line):
            asked = command[1]
        names = line.split()
        if not names or not all(map(_GPU.fullmatch, names)):
            continue
        rows = [row.split() for row in lines[start + 1 : start + 1 + len(names)]]
        if not (rows and len(rows[0]) > 1 and _P2P_CELLS.issuperset(rows[0][1:])):
            continue
        if [(row[:1], len(row) - 1) for row in rows] != [([name], len(names)) for name in names]:
            raise InputError(f"{where}:{start + 1}: this p2p matrix is cut short. Give all of it.")
        lines[start : start + 1 + len(names)] = [""] * (1 + len(names))
        cells = {
            (one, other): {rows[one][1 + other], rows[other][1 + one]}
            for one, other in combinations(range(len(names)), 2)
        }
        p2p = {pair: both == {"OK"} for pair, both in cells.items() if "U" not in both}
        cards = {int(name.removeprefix("GPU")): Found() for name in names}
        # Cards may have no atomics (a) or NVLink (n), and yet read and write each other's memory.
        readings.append(SmiReading(cards, p2p=p2p if set(asked) & set("rwp") else {}))
    return readings, "\n".join(lines)


_SYNONYMS = {"gpu_name": "name", "gpu_uuid": "uuid", "enforced.power.limit": "power.limit"}
_NAME = r"(NVIDIA|Tesla|Quadro|GeForce|GRID|TITAN) [^:|]+|(A100|V100)-\S+"
# Without a header, only what gives itself away is taken. Three fields look like a PCIe generation.
_LOOKS = {"name": _NAME, "uuid": r"GPU-[0-9a-f-]+", "compute_cap": r"[0-9]{1,2}\.[0-9]"}


def read_query(text: str, where: str) -> SmiReading | None:
    """Read `nvidia-smi --query-gpu=... --format=csv`, with any fields, and even with no header."""
    lines = text.splitlines()
    tables = [_rows(lines, delimiter, where) for delimiter in ",;\t"]
    rows = max(tables, key=lambda rows: sum(map(len, rows.values())))
    cards = []
    for place, (line, row) in enumerate(rows.items()):
        try:
            index = whole(row.get("index"))
            cards.append((place if index is None else index, _card(row)))
        except InputError as error:
            raise InputError(f"{where}:{line}: {error}") from None
    return indexed(cards, where) if cards else None


def _rows(lines: Sequence[str], delimiter: str, where: str) -> dict[int, Mapping[str, str]]:
    """Read each card's fields, by its line. What precedes a header is a prompt or a title."""
    header: list[str] = []
    rows: dict[int, Mapping[str, str]] = {}
    for number, line in enumerate(lines, 1):
        cells = _cells(line, delimiter)
        fields = [_field(cell) for cell in cells]
        if "name" in fields and "--query" not in line:
            rows, header = rows if header else {}, fields
        elif header and len(cells) >= len(header) and not any(cells[len(header) :]) and any(cells):
            rows[number] = dict(zip(header, cells, strict=False))
        elif any(re.fullmatch(_NAME, cell) for cell in cells):
            if header:
                raise InputError(
                    f"{where}:{number}: {len(cells)} values, under a header of {len(header)}."
                )
            rows[number] = _recognized(cells)
    return {number: row for number, row in rows.items() if said(row.get("name"))}


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _field(heading: str) -> str:
    name = heading.partition("[")[0].strip().casefold()
    return _SYNONYMS.get(name, name)


def _recognized(cells: Sequence[str]) -> dict[str, str]:
    row = {
        key: cell
        for key, look in _LOOKS.items()
        for cell in reversed(cells)
        if re.fullmatch(look, cell)
    }
    if re.fullmatch("[0-9]{1,2}", cells[0]):
        row["index"] = cells[0]
    if sizes := [cell for cell in cells if re.fullmatch("[0-9]+ ?MiB", cell)]:
        row["memory.total"] = max(sizes, key=lambda cell: size(cell) or 0)
    return row


def _card(row: Mapping[str, str]) -> Found:
    capability = said(row.get("compute_cap"))
    if capability and not re.fullmatch(r"[0-9]{1,2}([.,][0-9]+)?", capability):
        raise InputError(f"'{capability}' is not a compute capability.")
    return Found(
        name=said(row["name"]),
        uuid=said(row.get("uuid")),
        total_bytes=size(row.get("memory.total")),
        driver_bytes=size(row.get("memory.reserved")),
        used_bytes=size(row.get("memory.used")),
        compute_capability=float(capability.replace(",", ".")) if capability else None,
        # The current generation drops to 1 while a card is idle.
        pcie_generation=whole(row.get("pcie.link.gen.max")),
        pcie_lanes=whole(row.get("pcie.link.width.max")),
        power_limit_w=watts(row.get("power.limit")),
        mig=enabled(row.get("mig.mode.current")),
    )


_ROOT = "nvidia_smi_log"
_LINK = "pci/pci_gpu_link_info"
_POWER_LIMITS = ("gpu_power_readings/current_power_limit", "power_readings/power_limit")


def read_report(text: str, where: str) -> SmiReading | None:
    """Read `nvidia-smi -q -x`: the full report, as XML."""
    if (start := text.find(f"<{_ROOT}")) < 0:
        return None
    # From the root alone: that drops a shell's prompts, and any entities that a DTD defines.
    body, end, _ = text[start:].partition(f"</{_ROOT}>")
    if f"<{_ROOT}" in text[start + 1 :]:
        raise InputError(f"{where}: it holds several reports. Give one host's output at a time.")
    try:
        # Cards come in order of index. `minor_number` is not it, and `attached_gpus` may be more.
        cards = [_card_in_report(gpu) for gpu in ElementTree.fromstring(body + end).findall("gpu")]
    except ElementTree.ParseError as error:
        line = text.count("\n", 0, start) + error.position[0]
        raise InputError(f"{where}:{line}: the XML is damaged, or cut short.") from None
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return indexed(list(enumerate(cards)), where) if cards else None


def _card_in_report(gpu: ElementTree.Element) -> Found:
    slices = (size(each.text) for each in gpu.findall("mig_devices/*/fb_memory_usage/total"))
    limits = (said(gpu.findtext(path)) for path in _POWER_LIMITS)
    return Found(
        name=said(gpu.findtext("product_name")),
        uuid=said(gpu.findtext("uuid")),
        total_bytes=size(gpu.findtext("fb_memory_usage/total")),
        driver_bytes=size(gpu.findtext("fb_memory_usage/reserved")),
        used_bytes=size(gpu.findtext("fb_memory_usage/used")),
        pcie_generation=whole(gpu.findtext(f"{_LINK}/pcie_gen/max_link_gen")),
        pcie_lanes=whole(gpu.findtext(f"{_LINK}/link_widths/max_link_width")),
        power_limit_w=watts(next(filter(None, limits), None)),
        mig=enabled(gpu.findtext("mig_mode/current_mig")),
        mig_slices_bytes=tuple(filter(None, slices)) or None,
    )


MAX_FILE_BYTES = 16 * 2**20

_COMMANDS = (
    "`nvidia-smi`, `nvidia-smi -q -x`, `nvidia-smi -L`, `nvidia-smi topo -m` or "
    "`nvidia-smi --query-gpu=index,name,uuid,memory.total --format=csv`"
)
_STYLE = re.compile(r"\x1b?\[[0-9;]{1,8}m")  # a paste often loses the escape, and keeps the rest
_FAILURE = re.compile(
    r"(?im)^\s*(error\b.*|nvidia-smi has failed.*|failed to .*|no devices were found.*|"
    r"unable to determine .*|.*command not found.*)"
)


def read_files(paths: Sequence[Path], name: str) -> HostFindings:
    """Put one host together from all the outputs in these files."""
    readings = [(path, reading) for path in paths for reading in _read_file(path)]
    first_path, first = readings[0]
    cards = dict(first.cards)
    for path, reading in readings[1:]:
        if reading.cards.keys() != cards.keys():
            raise InputError(
                f"{first_path} has GPUs {_listed(first)}, but {path} has {_listed(reading)}. "
                "Give one host's output at a time."
            )
        cards = {i: _merged(cards[i], reading.cards[i], f"{path}: GPU {i}") for i in cards}
    matrices = {reading.paths for _, reading in readings if reading.paths}
    if len(matrices) > 1:
        raise InputError("Two topologies disagree. Give one host's output at a time.")
    p2p: dict[tuple[int, int], bool] = {}
    for _, reading in readings:
        p2p |= {pair: works and p2p.get(pair, True) for pair, works in reading.p2p.items()}
    return HostFindings(
        name=name,
        source=f"Read from {', '.join(path.name for path in paths)}. Nothing was measured.",
        cards=tuple(cards[index] for index in sorted(cards)),
        paths=next(iter(matrices), None),
        p2p=p2p,
    )


def _read_file(path: Path) -> list[SmiReading]:
    text = _STYLE.sub("", read_text(path, MAX_FILE_BYTES)).replace("\N{NO-BREAK SPACE}", " ")
    p2p, text = take_p2p(text, str(path))
    readers = (read_report, read_query, read_listing, read_table, read_matrix)
    readings = [reading for read in readers if (reading := read(text, str(path)))] + p2p
    if readings:
        return readings
    if failure := _FAILURE.search(text):
        raise InputError(
            f"{path} holds no cards and no topology, but a failure of nvidia-smi: "
            f"{failure[1].strip()[:200]}"
        )
    raise InputError(f"{path} names no card and has no topology. Save the output of {_COMMANDS}.")


def _merged(known: Found, more: Found, where: str) -> Found:
    if _is_cut_from(known.name, more.name):
        known = replace(known, name=more.name)
    elif _is_cut_from(more.name, known.name):
        more = replace(more, name=known.name)
    for key in ("name", "uuid"):
        before, now = getattr(known, key), getattr(more, key)
        if before and now and before != now:
            raise InputError(
                f"{where} is {now}, but was {before} before. Give one host's output at a time."
            )
    return replace(more, **{k: v for k, v in asdict(known).items() if v is not None})


def _is_cut_from(short: str | None, whole: str | None) -> bool:
    return bool(
        short and whole and short.endswith(CUT) and whole.startswith(short.removesuffix(CUT))
    )


def _listed(reading: SmiReading) -> str:
    return ", ".join(map(str, reading.cards))
