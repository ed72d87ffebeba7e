"""Predicted against measured: the speed and memory of real GPUs.

    python benchmarks/accuracy.py DATA_FOLDER [--plot docs/accuracy.png]

DATA_FOLDER holds measured/speed.csv, measured/memory.csv, measured/kernels/ and models/.
Every prediction comes from `estimate`. It takes about two minutes, most of it refitting.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

from mixfleet.api.reports.calibration import format_error
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.links import DEFAULT_NETWORK
from mixfleet.planner.calibration.calibrate import compare, read_study, score, scores_by
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.estimate.estimate import estimate
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Formats

GIB = 2**30
LARGE_POOL_GIB = 5
LOGGED_CARDS = {"H100 80GB": "H100-SXM"}
LOGGED_FORMATS = {"compressed-tensors": "fp8", "gptq_marlin": "int4"}
AISIMULATE_TPOT_MS = {1: 47, 16: 64, 40: 96}  # its predictions, by clients
AISIMULATE_TOKENS_PER_S = 1965  # from six replicas, within TTFT 5 s and TPOT 100 ms
PANELS = {
    "Throughput (output tokens/s)": lambda each: each.figure == "output_tokens_per_s",
    "Inter-token latency (ms)": lambda each: each.figure == "itl_ms",
    "TTFT without queueing (ms)": lambda each: each.figure == "ttft_ms" and not is_queued(each),
    "TTFT under load (ms)": lambda each: is_queued(each),
}


def is_queued(comparison):
    return comparison.measurement.under_load(comparison.figure)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def compared(samples, engines):
    comparisons = []
    for sample in samples:
        result = estimate(engine=engines[sample.engine], **vars(sample.measurement.options))
        comparisons += compare(sample.measurement, vars(result))
    return comparisons


def speed(data):
    study = read_study(data / "measured/speed.csv", fresh=True)
    shipped = {name: load_engine(name) for name in study.starts}
    refitted = study.fitted(study.samples)
    same = all(refitted[name].gpu == shipped[name].gpu for name in shipped)
    print(f"{len(study.samples):,} rows. A fresh fit gives the shipped constants: {same}.")

    def left_out(key):
        return [each for fold in study.folds(key) for each in compared(*fold)]

    ways = {
        "priors alone": compared(study.samples, study.starts),
        "in sample": compared(study.samples, shipped),
        "card left out": left_out(lambda sample: sample.measurement.card),
        "model left out": left_out(lambda sample: sample.measurement.options.model.source),
    }

    def line(label, errors, values=""):
        print(f"{label:32}{values:>7}" + "".join(f"{text:>17}" for text in errors))

    line("\nMedian / p90 absolute error", ways, " values")
    for label, kept in {"All but TTFT under load": lambda c: not is_queued(c), **PANELS}.items():
        scores = [score(filter(kept, way)) for way in ways.values()]
        errors = [format_error(each.speed or each.ttft_under_load) for each in scores]
        line(label, errors, scores[0].values)
    for key in (lambda each: each.measurement.card, lambda each: each.measurement.engine):
        groups = [scores_by(key, [c for c in way if not is_queued(c)]) for way in ways.values()]
        print()
        for name, first in groups[0].items():
            line(name, [format_error(group[name].speed) for group in groups], first.values)
    return ways["card left out"]


def memory(data):
    print(f"\n{'Start-up log':44}{'weights':>9}{'KV tokens':>11}{'logged':>11}{'error':>9}  fits")
    weight_errors, pool_errors, verdicts = [], [], []
    for row in rows_of(data / "measured/memory.csv"):
        result = estimate(
            model=data / "models" / row["config"],
            card=LOGGED_CARDS.get(row["card"], row["card"]),
            tp=int(row["tp"]),
            pp=int(row["pp"]),
            engine="vllm-eager" if row["enforce_eager"] == "True" else "vllm",
            weights=LOGGED_FORMATS.get(row["weight_dtype_quant"].partition("/")[2]),
            kv=None if row["kv_dtype"] == "auto" else row["kv_dtype"],
            memory_utilization=float(row["gpu_memory_utilization"] or 0) or None,
            max_context=int(row["max_model_len"]),
            max_batch_tokens=int(row["max_num_batched_tokens"]),
        )
        verdicts.append(result.fits == (row["outcome"] in ("ok", "kv_allocated")))
        text = f"{row['config'].partition('--')[2]} {row['card']} TP{row['tp']} PP{row['pp']}"
        text, weights = f"{text:44}", ""
        if row["weights_gib_per_rank"]:
            # Logs give the distinct values in no order, so each is set beside its nearest.
            logged = [float(gib) * GIB for gib in row["weights_gib_per_rank"].split(";")]
            grid = [[abs(p / m - 1) for m in logged] for p in result.weights_bytes_per_rank]
            weight_errors.append(max(map(min, [*grid, *zip(*grid, strict=True)])))
            weights = f"{weight_errors[-1]:.1%}"
        pool = f"{'':20}"
        if row["kv_tokens"]:
            error = result.kv_tokens / int(row["kv_tokens"]) - 1
            large = min(map(float, row["kv_cache_gib"].split(";"))) > LARGE_POOL_GIB
            pool_errors += [abs(error)] * large
            pool = f"{int(row['kv_tokens']):>11,}{error:>+8.1%}{' ' if large else '*'}"
        verdict = f"{result.fits}, {'right' if verdicts[-1] else 'WRONG'}"
        print(f"{text}{weights:>9}{result.kv_tokens:>11,}{pool}  {verdict}")
    print(
        f"* a pool under {LARGE_POOL_GIB} GiB\nWorst weights {max(weight_errors):.1%}; worst of "
        f"{len(pool_errors)} large pools {max(pool_errors):.1%}; "
        f"fit or no fit right in {sum(verdicts)} of {len(verdicts)}."
    )


def gaming_card(data):
    """No end-to-end row is of a 24 GB card, but one layer's kernels were timed on an RTX 4090."""
    times = {"layernorm": 2, "qkv_proj": 1, "rotary_emb": 1, "o_proj": 1}
    times |= {"gate_up_proj": 1, "act_fn": 1, "down_proj": 1}
    measured_us = defaultdict(float)
    for row in rows_of(data / "measured/kernels/ops_rtx4090.csv"):
        measured_us[int(row["tokens"])] += (
            1e3 * float(row["latency_ms"]) * times.get(row["layer"], 0)
        )
    model = load_model(str(data / "models/meta-llama--Meta-Llama-3.1-8B")).architecture
    formats = Formats(dtype="bf16", weights="bf16", kv="bf16")
    cards, shards = [card_type("RTX-4090")], split_stage(model, [1])
    cost = StageCost(model, load_engine("vllm"), cards, shards, formats, DEFAULT_NETWORK)
    print("\nOne layer of Llama-3.1-8B on an RTX 4090, without attention")
    for tokens in (1, 16, 64, 256, 2048):
        predicted_us = 1e6 * cost.layer_s(0, StepSize(tokens, 0, 0, 0, tokens))
        print(
            f"{tokens:5} tokens: predicted {predicted_us:,.0f} us, measured "
            f"{measured_us[tokens]:,.0f} us ({predicted_us / measured_us[tokens] - 1:+.0%})"
        )


def second_opinion(data):
    model = load_model(str(data / "models/Qwen--Qwen3-32B"))
    setup = {"card": "L40S", "tp": 2, "engine": "vllm", "input_tokens": 1105, "output_tokens": 265}
    results = {n: estimate(model=model, concurrency=n, **setup) for n in range(1, 129)}
    print("\nQwen3-32B on two L40S, beside aisimulate. Both are predictions.")
    for clients, theirs_ms in AISIMULATE_TPOT_MS.items():
        print(f"{clients:5} clients: TPOT {results[clients].itl_ms:.0f} ms against {theirs_ms} ms")
    best = max(
        each.output_tokens_per_s
        for each in results.values()
        if each.ttft_ms <= 5000 and each.itl_ms <= 100
    )
    print(f"Six replicas: {6 * best:,.0f} against {AISIMULATE_TOKENS_PER_S:,} output tokens/s")


def plot(comparisons, path):
    figure, axes = plt.subplots(2, 2, figsize=(9, 9), layout="constrained")
    cards = sorted({each.measurement.card for each in comparisons})
    for axis, (title, kept) in zip(axes.flat, PANELS.items(), strict=True):
        points = list(filter(kept, comparisons))
        values = [value for each in points for value in (each.measured, each.predicted) if value]
        ends = [min(values) / 1.3, max(values) * 1.3]
        band = ([end * factor for end in ends] for factor in (0.75, 1.25))
        axis.fill_between(ends, *band, color="0.9", label="within 25%")
        axis.plot(ends, ends, color="0.4", linewidth=0.7)
        for card, marker in zip(cards, "osD^vP", strict=True):
            own = [each for each in points if each.measurement.card == card]
            measured, predicted = [c.measured for c in own], [c.predicted for c in own]
            axis.scatter(measured, predicted, 9, marker=marker, alpha=0.6, lw=0, label=card)
        result = score(points)
        errors = format_error(result.speed or result.ttft_under_load)
        axis.set_title(f"{title}\nmedian / p90 error {errors}", fontsize=10)
        axis.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
        axis.set(xlabel="measured", ylabel="predicted")
    axes[0, 0].legend(frameon=False, markerscale=2, fontsize=9)
    figure.suptitle("Each card predicted by a fit that left it out")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument(
        "--plot", type=Path, default=Path(__file__).parents[1] / "docs/accuracy.png"
    )
    arguments = parser.parse_args()
    plot(speed(arguments.data), arguments.plot)
    memory(arguments.data)
    gaming_card(arguments.data)
    second_opinion(arguments.data)


if __name__ == "__main__":
    main()
