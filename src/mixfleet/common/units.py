"""Sizes, bandwidths and durations, read as people type them and written as people read them."""

import re
from collections.abc import Mapping
from decimal import Decimal

from mixfleet.common.errors import InputError

_QUANTITY = re.compile(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?)\s*(\D*)")
_LARGEST = Decimal("1e18")
_LEAST_BYTES_S = Decimal(1) / 8

_DECIMAL_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BINARY_PREFIXES = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_PREFIXES = _DECIMAL_PREFIXES | _BINARY_PREFIXES
_PREFIX = "(?i:([kmgt]i?)?)"

# A word such as "bit" or "byte" may be in any case. A lone B is told from a lone b by its case
# alone, so that counts only where the rest of the unit shows that the writer minded case.
_SIZE = re.compile(_PREFIX + r"(?:B|(?i:bytes?)|(?<![KMGT])b|(?<=i))")
_BYTE_RATE = re.compile(_PREFIX + r"(?:B(?:/s|/sec|ps)|(?i:bytes?/s(?:ec)?)|(?i:(?<=i)b/s))")
_BIT_RATE = re.compile(
    _PREFIX + r"(?:(?i:bits?(?:/s|/sec|ps)?|be|ige)|bps|(?<=[KMGT])b(?:/s|/sec))"
)

_SECONDS = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-9": "ns",
        "1e-6": "us \N{GREEK SMALL LETTER MU}s usec microsecond microseconds",
        "1e-3": "ms msec millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "min minute minutes",
    }.items()
    for name in names.split()
}

_SIZE_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
_BYTE_RATE_UNITS = {"TB/s": 10**12, "GB/s": 10**9, "MB/s": 10**6, "kB/s": 10**3, "B/s": 1}
_BIT_RATE_UNITS = {"Tbit/s": 125 * 10**9, "Gbit/s": 125 * 10**6, "Mbit/s": 125_000, "kbit/s": 125}
_DURATION_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6}


def parse_bytes(text: str) -> int:
    """Parse a size into bytes. A GB is 10^9 bytes and a GiB is 2^30."""
    hint = "Write it like '24 GiB' or '500 MB'."
    number, unit = _split(text, "size", hint)
    if not (match := _SIZE.fullmatch(unit)):
        raise InputError(f"'{unit}' in '{text}' is not a unit of size. {hint}")
    return int(number * _scale(match))


def parse_bandwidth(text: str) -> float:
    """Parse a bandwidth into bytes a second."""
    hint = "Write it like '10 Gbit/s' (bits) or '1.6 TB/s' (bytes)."
    number, unit = _split(text, "bandwidth", hint)
    if not number:
        raise InputError(f"a bandwidth must be above zero, not '{text}'.")
    if match := _BYTE_RATE.fullmatch(unit) or _BIT_RATE.fullmatch(unit):
        bytes_s = number * _scale(match) / (8 if match.re is _BIT_RATE else 1)
        if bytes_s < _LEAST_BYTES_S:
            raise InputError(f"'{text}' is below the least bandwidth, 1 bit/s. {hint}")
        return float(bytes_s)
    if re.fullmatch(r"[kmgt](b(/s|/sec|ps)?)?", unit, re.IGNORECASE):
        amount = f"{number} {unit[0].upper()}"
        raise InputError(
            f"'{text}' could be bits or bytes a second. Write '{amount}bit/s' or '{amount}B/s'."
        )
    raise InputError(f"'{unit}' in '{text}' is not a unit of bandwidth. {hint}")


def parse_duration(text: str) -> float:
    """Parse a duration into seconds."""
    hint = "Write it like '5 s', '100 ms' or '10 us'."
    number, unit = _split(text, "duration", hint)
    # Folding also turns the micro sign into the Greek letter.
    if unit.casefold() not in _SECONDS:
        raise InputError(f"'{unit}' in '{text}' is not a unit of time. {hint}")
    return float(number * _SECONDS[unit.casefold()])


def format_bytes(size_bytes: float, *, exact: bool = False) -> str:
    """Write a size to three figures, or with `exact` so that it parses back to the same value."""
    if not exact:
        return _format(size_bytes, _SIZE_UNITS, exact=False)
    unit = next(unit for unit, scale in _SIZE_UNITS.items() if size_bytes % scale == 0)
    return f"{int(size_bytes) // _SIZE_UNITS[unit]} {unit}"


def format_bandwidth(bytes_s: float, *, bits: bool = False, exact: bool = False) -> str:
    """Write a rate in bytes as for memory, or with `bits` as for networks."""
    return _format(bytes_s, _BIT_RATE_UNITS if bits else _BYTE_RATE_UNITS, exact)


def format_duration(seconds: float, *, exact: bool = False) -> str:
    return _format(seconds, _DURATION_UNITS, exact) if seconds else "0 s"


def _split(text: str, kind: str, hint: str) -> tuple[Decimal, str]:
    text = text.strip()
    if text.startswith("-"):
        raise InputError(f"a {kind} cannot be negative, as '{text}' is.")
    if re.match(r"[0-9]+,[0-9]", text):
        raise InputError(f"the comma in '{text}' is ambiguous. Drop it, or use a decimal point.")
    if re.match(r"[1-9][0-9]{0,2}\.[0-9]00(?![0-9])", text):  # 1.555 TB/s is a usual figure
        raise InputError(
            f"the point in '{text}' could separate thousands. Drop it, or the zeros at the end."
        )
    if not (match := _QUANTITY.fullmatch(text)):
        raise InputError(f"'{text}' is not a {kind}. {hint}")
    if not match[2]:
        raise InputError(f"'{text}' has no unit. {hint}")
    if Decimal(match[1]) > _LARGEST:
        raise InputError(f"'{text}' is too large to be a {kind}.")
    return Decimal(match[1]), "".join(match[2].split())


def _scale(unit: re.Match[str]) -> int:
    return _PREFIXES[(unit[1] or "").casefold()]


def _format(value: float, units: Mapping[str, float], exact: bool) -> str:
    """Write a value in the largest unit that it fills. `units` runs from large to small."""
    unit = next((unit for unit, scale in units.items() if abs(value) >= scale), list(units)[-1])
    amount = Decimal(str(value)) / Decimal(str(units[unit]))
    if not exact:
        places = 2 - amount.adjusted()
        amount = round(amount, places) if places > 0 else amount.to_integral_value()
    return f"{amount.normalize():f} {unit}"
