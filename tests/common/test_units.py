import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mixfleet.common.errors import InputError
from mixfleet.common.units import (
    format_bandwidth,
    format_bytes,
    format_duration,
    parse_bandwidth,
    parse_bytes,
    parse_duration,
)


@pytest.mark.parametrize(
    ("parse", "value", "spellings"),
    [
        (parse_bytes, 24 * 2**30, ["24 GiB", "24GiB", "24 gib", "24 GIB", "24Gi", "24576 MiB"]),
        (parse_bytes, 24 * 10**9, ["24 GB", "24gb", "24 GBytes", "0.024 TB", "2.4e10 B"]),
        (parse_bandwidth, 1.25e9, ["10 Gbit/s", "10 Gbps", "10gbps", "10 Gb/s", "10 GBIT/S"]),
        (parse_bandwidth, 1.25e9, ["10GbE", "10 GigE", "10 Gbit", "10000 Mbps", "10 Gbit / s"]),
        (parse_bandwidth, 1.6e12, ["1.6 TB/s", "1600 GBps", "1600 GB/sec", "1600 gbyte/s"]),
        (parse_bandwidth, 2**30, ["1 GiB/s", "8 Gibit/s", "1024 MiBps"]),
        (parse_duration, 1e-5, ["10 us", "10\u00b5s", "10 \u03bcs", ".01 ms", "10000 ns"]),
        (parse_duration, 90, ["90s", "90 seconds", "1.5 min", "90000 MS"]),
    ],
)
def test_spellings(parse, value, spellings):
    assert {text: parse(text) for text in spellings} == dict.fromkeys(spellings, value)


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_bytes, "24", "no unit"),
        (parse_bytes, "24 G", "not a unit of size"),
        (parse_bytes, "24 Gb", "not a unit of size"),
        (parse_bytes, "24 Gbit", "not a unit of size"),
        (parse_bytes, "1,024 MiB", "comma"),
        (parse_bandwidth, "1.000 Mbit/s", "thousands"),
        (parse_duration, "2.500ms", "thousands"),
        (parse_bytes, "-1 GiB", "negative"),
        (parse_bytes, "1e99 GiB", "too large"),
        (parse_bytes, "inf GiB", "not a size"),
        (parse_bandwidth, "10", "no unit"),
        (parse_bandwidth, "10 gb/s", "'10 Gbit/s' or '10 GB/s'"),
        (parse_bandwidth, "10 GBPS", "bits or bytes"),
        (parse_bandwidth, "10G", "bits or bytes"),
        (parse_bandwidth, "0 GB/s", "above zero"),
        (parse_bandwidth, "10 ms", "not a unit of bandwidth"),
        (parse_duration, "100", "no unit"),
        (parse_duration, "5 m", "not a unit of time"),
    ],
)
def test_refusals(parse, text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text)


def test_formats_keep_three_figures():
    assert format_bytes(47_577_500_221) == "44.3 GiB"
    assert format_bytes(700 * 2**20) == "700 MiB"
    assert format_bytes(0) == "0 B"
    assert format_bandwidth(1.25e9) == "1.25 GB/s"
    assert format_bandwidth(1.25e9, bits=True) == "10 Gbit/s"
    assert format_duration(0.0123456) == "12.3 ms"
    assert format_duration(1200) == "1200 s"


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**50), st.floats(1, 1e15), st.floats(1e-9, 1e4), st.booleans())
def test_exact_formats_parse_back(size, bandwidth, seconds, bits):
    assert parse_bytes(format_bytes(size, exact=True)) == size
    assert parse_bandwidth(format_bandwidth(bandwidth, bits=bits, exact=True)) == bandwidth
    assert parse_duration(format_duration(seconds, exact=True)) == seconds
