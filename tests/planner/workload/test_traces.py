import json
import random
from datetime import datetime, timedelta
from statistics import fmean

import pytest

from mixfleet.common.errors import InputError
from mixfleet.planner.workload.from_trace import workload_from_trace
from mixfleet.planner.workload.traces import read_trace

EXPECTED = [(0, 374, 44), (1.5, 1200, 109), (62.25, 90, 7)]
SPELLINGS = {
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 23:59:46.5000000,374,44\r\n"
    "2023-11-16 23:59:48.0000000,1200,109\r\n2023-11-17 00:00:48.7500000,90,7\r\n",
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens\n"
    "5,a,374,44,418\n6.5,a,1200,109,1309\n67.25,b,90,7,97",
    "mooncake": '{"timestamp": 0, "input_length": 374, "output_length": 44}\n\n'
    '{"timestamp": 1500, "input_length": 1200, "output_length": 109}\n'
    '{"timestamp": 62250, "input_length": 90, "output_length": 7}\n',
    "openai usage in a list": json.dumps(
        [
            {"created": 1.7e9 + at, "usage": {"prompt_tokens": prompt, "completion_tokens": output}}
            for at, prompt, output in EXPECTED
        ],
        indent=2,
    ),
    "european spreadsheet": "Load test;;\n;;\nTime;PROMPT TOKENS;Output tokens;\n"
    "0,00;374;44;\n;;\n1,50;1.200;109,0;\n62,25;90;7;\n",
    "unsorted unix milliseconds": "ts\tisl\tosl\n1700000062250\t90\t7\n"
    "1700000000000\t374\t44\n1700000001500\t1,200\t109\n",
    "unit in the name": "arrival (ms), input_len, output_len\n0, 374, 44\n1500, 1200, 109\n"
    "62250, 90, 7\n",
    "one day, either order": "time,isl,osl\n1/2/2024 11:59:46 AM,374,44\n"
    "1/2/2024 11:59:47.5 AM,1200,109\n1/2/2024 12:00:48.25 PM,90,7\n",
    "zones and month names": 'time,isl,osl\n"Nov 16, 2023 10:00:00 UTC",374,44\n'
    "2023-11-16T12:00:01.5+02:00,1200,109\n16 November 2023 05:01:02.25 -0500,90,7\n",
    "hours ahead of GMT": "time,isl,osl\n2023-01-02 10:00:00Z,374,44\n"
    "2023-01-02 12:00:01.5 GMT+02,1200,109\n2023-01-02 09:01:02.25 UTC-01:00,90,7\n",
    "date and time apart": "Date;Time;isl;osl\n16.11.2023;23:59:46,5;374;44\n"
    "16.11.2023;23:59:48;1200;109\n17.11.2023;00:00:48,75;90;7\n",
    "a date column with times": "Date,isl,osl\n2023-11-16 23:59:46.5 CET,374,44\n"
    "2023-11-16 23:59:48 CET,1200,109\n2023-11-17 00:00:48.75 CET,90,7\n",
    "spreadsheet days": "Time (days),isl,osl\n"
    + "".join(f"{45356.5 + at / 86400},{prompt},{output}\n" for at, prompt, output in EXPECTED),
}


def write(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "trace.csv"
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_requests(tmp_path, spelling, encoding):
    trace = read_trace(write(tmp_path, SPELLINGS[spelling], encoding))
    found = [(round(r.arrival_s, 4), r.input_tokens, r.output_tokens) for r in trace.requests]
    assert found == EXPECTED
    assert trace.timed


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y%m%d%H%M",
        "%Y%m%d%H%M%S",
        "%Y%m%d%H%M%S000",
        "%Y%m%dT%H%M%S.%fZ",
        "%Y%m%d-%H%M%S",
        "[%d/%b/%Y:%H:%M:%S +0100]",
        "%a %b %e %H:%M:%S %Y",
        "%a %b %d %H:%M:%S CEST %Y",
        "%b %d %Y %I:%M %p PST",
        "%d/%m/%Y %H:%M",
        "Tues %d %b %Y %H:%M utc",
        "%m/%d/%y %I:%M %p",
    ],
)
def test_times_as_logs_write_them(tmp_path, spelling):
    gaps, start = [0, 60, 180, 86_400], datetime(2023, 12, 31, 23, 58)
    rows = (f"{start + timedelta(seconds=gap):{spelling}},5,5\n" for gap in gaps)
    trace = read_trace(write(tmp_path, "time,isl,osl\n" + "".join(rows)))
    assert [request.arrival_s for request in trace.requests] == gaps


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It is empty"),
        ("a,b\n1,2\n", "It begins 'a,b'"),
        ("isl,osl\n", "no requests"),
        ("isl,osl\n5,0\n", "every request"),
        ("isl,osl\n5,1\n-5,1\n", "csv:3: isl is '-5'"),
        ("isl,osl\n5,1\n5.5,1\n", "csv:3: isl is '5.5'"),
        ("isl,osl\n5,1\n1e999,1\n", "csv:3: isl is '1e999'"),
        ("title\nisl,osl\n5,1\n5\n", "csv:4: osl is empty"),
        ("isl,osl\n# remark\n#DIV/0!,1\n", "csv:3: isl is '#DIV/0!'"),
        ("isl,osl\n1,200,30\n", "csv:2: 3 values under 2"),
        ("isl;osl\n5;1\n1.000;1\n", "csv:3: isl is '1.000', which can be read in two ways"),
        ("isl,osl,isl\n1,2,3\n", "csv:1: both 'isl' and 'isl'"),
        ("time,isl,osl\n1/2/2024 9:00,1,1\n1/3/2024 9:00,1,1\n", "csv:3: .* two ways"),
        ("time,isl,osl\n13/1/2024 9:00,1,1\n1/14/2024 9:00,1,1\n", "csv:3: time is"),
        ("time,isl,osl\nDec 31 23:59:00,1,1\nJan 1 00:01:00,1,1\n", "csv:2: time is"),
        ("time,isl,osl\n1,1,1\nsoon,1,1\n", "csv:3: time is 'soon'"),
        ("time,isl,osl\n45356.5,1,1\n45356.50002,1,1\n", "seconds or a spreadsheet's days"),
        ("time,isl,osl\n1.70964E+12,1,1\n1.70964E+12,1,1\n", "lost its last digits"),
        ("time,isl,osl\n2024-03-31 1:59 CET,1,1\n2024-03-31 3:00 CEST,1,1\n", "csv:2: time is"),
        ('{"isl": 1, "osl": 1}\n{"isl": 1,\n', "csv:3: not valid JSON"),
        ('{"isl": 1, "osl": 1}\n\n{"isl": 1}\n', "csv:3: osl is empty"),
        ('{"isl": 1}', "csv:1: no output length"),
        ('{"isl": 1, "osl": 1, "hash_ids": 3}', "csv:1: hash_ids must be a list"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_trace(write(tmp_path, text))


def test_failed_requests_are_skipped_and_counted(tmp_path, caplog):
    trace = read_trace(write(tmp_path, "isl,osl\n0,0\n7,3\n9,0\n"))
    assert [(r.input_tokens, r.output_tokens) for r in trace.requests] == [(7, 3)]
    assert not trace.timed
    assert "skipped 2 of 3 rows" in caplog.text


def test_block_ids_are_kept(tmp_path):
    path = write(tmp_path, '{"input_length": 600, "output_length": 1, "hash_ids": [4, 9]}')
    assert read_trace(path).requests[0].blocks == (4, 9)


def test_a_workload_has_the_true_means_and_the_longest_request(tmp_path):
    rng = random.Random(0)
    pairs = [(int(rng.lognormvariate(6, 1)) + 1, rng.randint(1, 500)) for _ in range(7000)]
    path = write(tmp_path, "isl,osl\n" + "".join(f"{i},{o}\n" for i, o in pairs))
    workload = workload_from_trace(path)
    assert workload.input_tokens == fmean(i for i, _ in pairs)
    assert workload.longest == max(map(sum, pairs))
    assert len(workload.lengths) == 2000
    assert fmean(i for i, _ in workload.lengths) == pytest.approx(workload.input_tokens, rel=0.02)
