"""The flags in advice's commands give the options that they were made from."""

from dataclasses import replace
from random import Random

from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.explain.flags import flags_of
from mixfleet.planner.options import make_options

WORKLOADS = [
    {},
    {"input_tokens": 1024, "output_tokens": 256},
    {"input_tokens": 300, "output_tokens": 1},
    {"input_tokens": 9000, "output_tokens": 50, "prefix_hit_rate": 0.25},
    {"input_tokens": 200, "output_tokens": 20, "turns": 3, "think_time": "1.5s"},
    {"trace": "trace.csv"},
    {"trace": "trace.csv", "arrivals": "poisson"},
]
CHOICES = {
    "model": ["Qwen/Qwen3-8B", "Qwen/Qwen3-14B"],
    "max_context": [12000, 16384],
    "ttft": ["2.5s", "125ms"],
    "tpot": ["auto", "none", "100ms", "33.3ms"],
    "percentile": [99, 99.9],
    "objective": ["throughput", "latency"],
    "weights": ["bf16", "fp8,int4"],
    "kv": ["bf16,fp8"],
    "speculate": ["ngram"],
    "disaggregate": ["auto", "never"],
    "survive": [0, 1],
    "engine": ["native", "vllm"],
    "max_weight_share": [0.8, 1],
    "rate": [0.125, 3],
}


def test_the_flags_give_the_same_options_whatever_the_fleet_files_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{n * n},{100 + n},{10 + n}\n" for n in range(20))
    (tmp_path / "trace.csv").write_text("timestamp,input_tokens,output_tokens\n" + rows)
    rng = Random(0)

    def drawn():
        some = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.3}
        return some | rng.choice(WORKLOADS)

    def essence(options):
        return replace(options, notes=(), engine_named=True, rate_given=False)

    for _ in range(200):
        defaults, flags = {"model": "Qwen/Qwen3-8B"} | drawn(), drawn()
        hosts = [{"cards": "L40S", "count": 2}]
        fleet = fleet_from_document({"defaults": defaults, "hosts": hosts})
        options = make_options(fleet, flags)
        again = make_options(fleet, flags_of(options))
        assert essence(again) == essence(options), (defaults, flags, flags_of(options))
        assert not flags_of(make_options(fleet, {})).keys() - {"max_context"}, defaults
