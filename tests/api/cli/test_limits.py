"""No count, length, rate or duration runs away: past its limit it is refused, with the amount."""

import json
import resource
from math import inf, nan
from pathlib import Path

import psutil
import pytest
from commands import command_line

import mixfleet
from mixfleet.api.bench.load import BenchFlags, make_load
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.simulator import simulate

pytestmark = pytest.mark.timeout(120)

DEFAULTS = {"model": "Qwen/Qwen3-8B", "input_tokens": 200, "output_tokens": 8}
HOST = {"name": "box", "cards": "L40S"}
PIN = {"stages": [{"cards": "box/0"}], "limits": {"max_sequences": 8}}
HUGE = 10**400  # too large for a float


def write_fleet(path, **changes):
    path.write_text(json.dumps({"defaults": DEFAULTS, "hosts": [HOST], "pin": [PIN]} | changes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_fleet(folder / "fleet.yaml")
    mixfleet.save_plan(mixfleet.plan(folder / "fleet.yaml"), folder / "plan.json")
    endless = load_model(DEFAULTS["model"]).config | {"max_position_embeddings": 10**7}
    (folder / "endless.json").write_text(json.dumps(endless))
    header = "time_s,input_tokens,output_tokens\n"
    (folder / "slow.csv").write_text(f"{header}0,5,5\n1e300,5,5\n")
    (folder / "fast.csv").write_text(f"{header}0,5,5\n1e-320,5,5\n")
    speeds = "model,card,input_tokens,output_tokens,itl_ms\nQwen3-8B,A10,8,8,1e-308\n"
    (folder / "speeds.csv").write_text(speeds)
    (folder / "long.csv").write_text(header + "0,5,8000\n" * 30_000)
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """A limit that fails to hold ends in a MemoryError, and spares the machine."""
    monkeypatch.chdir(folder)
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, usual[1]))
    yield command_line(monkeypatch, capsys)
    resource.setrlimit(resource.RLIMIT_AS, usual)


# The URL is no URL, so a load that got past its limits would be sent nowhere.
@pytest.mark.parametrize("command", ["simulate plan.json", "bench ://"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--requests 1000000000000", "--requests is 1,000,000,000,000, and the limit is 2,000,000"),
        ("--concurrency 1000000000000", "--clients is 1,000,000,000,000, and the limit"),
        (f"--clients {HUGE}", "and the limit is"),
        (f"--input-tokens {HUGE}", "the limit is 10,000,000"),
        ("--output-tokens 1000000000000", "the limit is 10,000,000"),
        ("--rate 1e308", "the limit is 1,000,000,000,000"),
        ("--rate 1e-308", "the least is 1e-06"),
        ("--rate inf", "--rate is inf"),
        ("--rate nan", "above zero"),
        ("--requests 0", "above zero"),
        ("--requests 1000000 --output-tokens 4000", "4,000,000,000 output tokens"),
        ("--requests 1000000 --input-tokens 4000", "4,000,000,000 prompt tokens"),
    ],
    ids=lambda value: value[:30],
)
def test_a_load_past_a_limit(run, command, flags, message):
    code, out, error = run(f"{command} {flags}")
    assert (code, out) == (2, "") and message in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulate plan.json --clients 50000000", "50,000,200 requests"),
        ("simulate plan.json --trace slow.csv", "rescale them with --rate"),
        ("simulate plan.json --trace long.csv", "240,000,000 output tokens"),
        ("bench :// --rate 1e6", "60,000,000 requests"),
        ("bench :// --rate 1e-6", "231.5 days"),
        ("plan fleet.yaml --objective latency --rate 5e-324", "from 1e-06"),
        ("plan fleet.yaml --model endless.json --output-tokens 5000000", "at most 131,072"),
        ("estimate --model Qwen3-8B --card L4 --tp 2 --hosts 2 --network 1e-99bit/s", "1 bit/s"),
        ("calibrate speeds.csv", "speeds.csv:2: itl_ms is 1e-308"),
        ("tune-draft plan.json --prompts none.txt --epochs 1000000000000", "1000"),
    ],
)
def test_other_flags_past_a_limit(run, arguments, message):
    code, out, error = run(arguments)
    assert (code, out) == (2, "") and message in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hosts": [HOST | {"count": 10**12}]}, "1,000,000,000,000 cards"),
        ({"hosts": [HOST | {"cards": {"type": "L4", "price": 1e308}}]}, "'price'"),
        ({"network": {"bandwidth": "1 Gbit/s", "latency": "1e18 min"}}, "at most 3,600 s"),
        ({"pin": [PIN | {"limits": {"microbatches": 10**6}}]}, "up to 1,024"),
        ({"pin": [PIN | {"speculation": {"draft": "ngram", "tokens": 10**12}}]}, "up to 128"),
        ({"defaults": DEFAULTS | {"objective": "latency", "rate": 1e-300}}, "from 1e-06"),
    ],
)
def test_a_fleet_file_past_a_limit(run, changes, message):
    write_fleet(Path("extreme.yaml"), **changes)
    code, out, error = run("plan extreme.yaml")
    assert (code, out) == (2, "") and "extreme.yaml:1" in error and message in error


def test_a_plan_file_past_a_limit(run):
    plan = json.loads(Path("plan.json").read_text())
    plan["replicas"][0]["speculation"] = {"draft": "ngram", "tokens": 10**12, "acceptance": 0.5}
    Path("edited.json").write_text(json.dumps(plan))
    code, _, error = run("simulate edited.json")
    assert code == 2 and "the limit is 128" in error


@pytest.mark.parametrize("value", [10**13, 1e308, inf, nan, -1, "many"])
@pytest.mark.parametrize(
    "keyword", ["rate", "clients", "concurrency", "requests", "input_tokens", "output_tokens"]
)
def test_python_keywords(run, keyword, value):
    with pytest.raises(mixfleet.InputError):
        mixfleet.simulate("plan.json", **{keyword: value})


def test_counts_are_whole(run):
    with pytest.raises(mixfleet.InputError, match="whole number"):
        mixfleet.simulate("plan.json", requests=2.5)
    with pytest.raises(mixfleet.InputError, match="whole number"):
        mixfleet.estimate(model="Qwen3-8B", card="L4", tp=2.5)


def test_a_trace_is_held_to_the_limits_of_bench(run):
    for trace, message in {"long.csv": "output tokens", "slow.csv": "years"}.items():
        with pytest.raises(mixfleet.InputError, match=message):
            make_load(BenchFlags(trace=Path(trace)), None)
    assert len(make_load(BenchFlags(trace=Path("long.csv"), requests=9), None).requests) == 9


@pytest.mark.parametrize(
    "flags", ["--rate 1e-6", "--rate 1e12", "--trace slow.csv --rate 1", "--trace fast.csv"]
)
def test_the_ends_of_a_range_give_figures(run, flags):
    code, out, _ = run(f"simulate plan.json --requests 20 --json {flags}")
    assert code == 0 and json.loads(out)["tpot_ms_p50"] > 0


def test_large_loads_are_let_through(run, monkeypatch):
    monkeypatch.setattr(simulate, "simulate_sample", lambda layout, load, *_: load)
    assert mixfleet.simulate("plan.json", requests=2_000_000).requests == 2_000_000
    write_fleet(Path("large.yaml"), hosts=[HOST | {"count": 200}], pin=[])
    # Only a sample of a large fleet is simulated, with its share of the clients.
    assert mixfleet.simulate(mixfleet.plan("large.yaml"), clients=3_000_000).clients == 3_000_000
