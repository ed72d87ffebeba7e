"""`serve --record-trace`: its prefix hashes, and that a full disk leaves no torn row."""

import asyncio
import resource
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import pytest
from serving import PATIENCE_S, ServeProcess, small_plan, wait_for

from mixfleet import InputError, save_plan
from mixfleet.api.http.recording import HEADER, TraceRecorder
from mixfleet.executor.types import Generation
from mixfleet.planner.workload.traces import read_trace

ROW = b'12.500,7,9,"[]"\n'
RELEASED = b"timestamp_s,input_tokens,output_tokens\n12.500,7,9\n"
# For each size at which the disk fills: one request then, and one when there is room again.
ON_A_FULL_DISK = """
import asyncio, resource, sys, time
from pathlib import Path
from types import SimpleNamespace
from mixfleet.api.http.recording import TraceRecorder
from mixfleet.executor.types import Generation

async def request(recorder, prompt_tokens):
    async def pieces():
        yield SimpleNamespace(token_ids=[0] * 256)
    generation = Generation([0] * prompt_tokens, 256)
    passed_on = recorder.recorded(pieces(), generation, time.perf_counter())
    assert [piece async for piece in passed_on]

usual = resource.getrlimit(resource.RLIMIT_FSIZE)
for room in range(90):
    recorder = TraceRecorder(path := Path(sys.argv[1], f"{room}.csv"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    asyncio.run(request(recorder, 100))
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    path.with_suffix(".full").write_bytes(path.read_bytes())
    asyncio.run(request(recorder, 200))
"""


def lengths(path):
    return [(each.input_tokens, each.output_tokens) for each in read_trace(path).requests]


def record(recorder, prompt=(0,) * 5, cache_salt=""):
    async def pieces():
        yield SimpleNamespace(token_ids=[0, 0])

    async def request():
        generation = Generation(prompt, 2, cache_salt=cache_salt)
        return [
            piece async for piece in recorder.recorded(pieces(), generation, time.perf_counter())
        ]

    assert asyncio.run(request())


def test_hashes_are_equal_just_where_the_prefix_cache_could_be_shared(tmp_path):
    recorder = TraceRecorder(path := tmp_path / "trace.csv")
    one, two, three = ([token] * 512 for token in (1, 2, 3))
    record(recorder, one + two)
    record(recorder, one + two + three + [4] * 100)
    record(recorder, three + two)
    record(recorder, one + two, cache_salt="another tenant")
    record(TraceRecorder(path), one + two)  # after a restart, with another secret
    first, continued, *strangers = (request.blocks for request in read_trace(path).requests)
    assert (len(first), len(continued), continued[:2]) == (2, 3, first)
    assert len({block for blocks in (continued, *strangers) for block in blocks}) == 3 + 3 * 2


def test_a_recording_without_hashes_is_added_to_in_its_own_columns(tmp_path, caplog):
    (path := tmp_path / "trace.csv").write_bytes(RELEASED + b"13.5,10")
    record(TraceRecorder(path), [1] * 600)
    assert "record to a new file" in caplog.text
    assert path.read_bytes().startswith(RELEASED)
    assert lengths(path) == [(7, 9), (600, 2)]


def test_wherever_the_disk_fills_only_whole_rows_stay(tmp_path):
    command = [sys.executable, "-c", ON_A_FULL_DISK, tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    whole = set()
    for path in tmp_path.glob("*.csv"):
        when_full = path.with_suffix(".full").read_bytes()
        fitted = when_full.endswith(b',100,256,"[]"\n')
        assert fitted or when_full in (b"", HEADER)
        assert lengths(path) == ([(100, 256), (200, 256)] if fitted else [(200, 256)])
        whole.add(fitted)
    assert whole == {False, True}


@pytest.mark.parametrize(
    ("left", "kept"),
    [
        (HEADER + ROW + b"12.5,100,2", [(7, 9)]),
        (HEADER + ROW + b"\0" * 5000, [(7, 9)]),
        (HEADER + b"1", []),
        (HEADER[:-1], []),
        (HEADER[:12], []),
    ],
    ids=["row", "zeros", "first row", "line end", "header"],
)
@pytest.mark.parametrize("at_start", [True, False])
def test_what_another_run_left_torn_is_cut_off(tmp_path, caplog, left, kept, at_start):
    recorder = TraceRecorder(path := tmp_path / "trace.csv")
    path.write_bytes(left)
    recorder = TraceRecorder(path) if at_start else recorder
    assert path.read_bytes() == left  # the server may yet fail to start
    record(recorder)
    assert "Dropped an unfinished row" in caplog.text
    assert lengths(path) == [*kept, (5, 2)]


def test_the_reader_takes_no_torn_row_for_a_true_one(tmp_path, caplog):
    path, last = tmp_path / "trace.csv", b"12.5,100,256"
    for end in range(1, len(last) + 1):
        path.write_bytes(HEADER + ROW + last[:end])
        assert lengths(path) == [(7, 9)]
        path.write_bytes(RELEASED + last[:end])
        assert lengths(path) == [(7, 9)]
    assert "skipped the last row" in caplog.text
    path.write_bytes(RELEASED.replace(b"timestamp_s", b"time") + last)  # no recording
    assert lengths(path) == [(7, 9), (100, 256)]


def test_another_kind_of_file_is_neither_cut_nor_added_to(tmp_path):
    recorder = TraceRecorder(path := tmp_path / "trace.csv")
    path.write_text("my\nnotes")
    record(recorder)
    with pytest.raises(InputError, match="not a recorded trace"):
        TraceRecorder(path)
    assert path.read_text() == "my\nnotes"


@pytest.mark.slow
def test_a_real_server_records_again_once_there_is_room(tmp_path):
    save_plan(small_plan(), tmp_path / "plan.json")
    earlier = HEADER + ROW * 10_000  # larger than the log, which the limit must spare
    (trace := tmp_path / "trace.csv").write_bytes(earlier + b"12.5,100,2")
    with ServeProcess(tmp_path, tmp_path / "plan.json", "--record-trace", trace) as server:
        url = f"{server.wait_until_ready().url}/v1/completions"
        body = {"prompt": [7] * 3, "max_tokens": 2, "ignore_eos": True}
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (len(earlier) + 9, usual[1]))
        assert httpx.post(url, json=body, timeout=PATIENCE_S).is_success
        wait_for(lambda: "Cannot record" in server.log)
        assert trace.read_bytes() == earlier
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, usual)
        assert httpx.post(url, json=body, timeout=PATIENCE_S).is_success
    assert lengths(trace) == [(7, 9)] * 10_000 + [(3, 2)]
