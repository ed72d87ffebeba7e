"""Predicted against measured: the speed and memory of real GPUs.

    python benchmarks/accuracy.py DATA_FOLDER [--plot docs/accuracy.png]
    python benchmarks/accuracy.py DATA_FOLDER --write-profiles

DATA_FOLDER holds models/, and in measured/ speed.csv, speed_small_cards.csv and memory.csv.
Every prediction comes from `estimate`. It takes about four minutes, most of it refitting.
"""

import argparse
import csv
from collections import defaultdict
from dataclasses import replace
from itertools import combinations, cycle
from pathlib import Path

import matplotlib.pyplot as plt

from mixfleet.api.reports.calibration import format_error
from mixfleet.hardware_profiles.engines import engine_file, engine_to_yaml, load_engine
from mixfleet.planner.calibration.calibrate import calibrate, compare, read_study, score, scores_by
from mixfleet.planner.calibration.fit import FitSample
from mixfleet.planner.estimate.estimate import estimate
from mixfleet.planner.models.sources import load_model

LARGE_CARDS, SMALL_CARDS = "speed.csv", "speed_small_cards.csv"
DISTINCT_RATIO = 1.15  # of two layouts' figures, from which their order counts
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


def table_of(each):
    return Path(each.measurement.origin.rpartition(":")[0]).name


def as_noted(options, dataset):
    """The options with what a small rig's `note` says and no column does."""
    if dataset == "rig4x3090":
        return replace(options, p2p=True, card=replace(options.card, power_limit_w=220))
    if dataset == "sglang2x3090":
        return replace(options, card=replace(options.card, power_limit_w=260))
    if dataset == "a100pcie":
        return replace(options, link="nvlink-pairs")
    if dataset == "pro6000":  # its cards are on different sockets
        return replace(options, p2p=False)
    return options


def read_studies(data):
    """All the runs with their rigs' notes applied, and as their columns alone describe them."""
    bare = read_study([data / "measured" / name for name in (LARGE_CARDS, SMALL_CARDS)], fresh=True)
    samples = []
    for sample in bare.samples:
        measurement = sample.measurement
        noted = replace(measurement, options=as_noted(measurement.options, measurement.dataset))
        samples.append(FitSample.of(noted, bare.starts[sample.engine]))
    return replace(bare, samples=samples), bare


def write_profiles(study):
    for name, profile in calibrate(study, "published benchmarks").profiles.items():
        engine_file(name).write_text(engine_to_yaml(profile), encoding="utf-8")
        print(f"Wrote {name}.")


def print_errors(title, ways, keys):
    """Print a column for each way of predicting, and rows by figure and by each of `keys`."""

    def line(label, errors, values):
        print(f"{label:32}{values:>7}" + "".join(f"{text:>17}" for text in errors))

    print(f"\n{title}")
    line("Median / p90 absolute error", ways, "values")
    for label, kept in {"All but TTFT under load": lambda c: not is_queued(c), **PANELS}.items():
        scores = [score(filter(kept, way)) for way in ways.values()]
        errors = [format_error(each.speed or each.ttft_under_load) for each in scores]
        line(label, errors, scores[0].values)
    for key in keys:
        groups = [scores_by(key, [c for c in way if not is_queued(c)]) for way in ways.values()]
        print()
        for name, first in groups[0].items():
            line(name, [format_error(group[name].speed) for group in groups], first.values)


def distinct_pairs(comparisons):
    """Yield the pairs of layouts that ran one load on one rig, and gave clearly unlike figures."""
    loads = defaultdict(list)
    for each in comparisons:
        run, options = each.measurement, each.measurement.options
        rig = (run.dataset, run.engine, run.card, options.model.source, options.weights)
        load = (options.mode, options.concurrency, options.input_tokens, options.output_tokens)
        loads[rig, load, each.figure].append(each)
    for runs in loads.values():
        for low, high in combinations(sorted(runs, key=lambda each: each.measured), 2):
            layouts = {(c.measurement.options.tp, c.measurement.options.pp) for c in (low, high)}
            if len(layouts) == 2 and high.measured >= DISTINCT_RATIO * low.measured:
                yield low, high


def print_ranking(ways):
    print(f"\nPairs of layouts that differ by {DISTINCT_RATIO - 1:.0%} or more, ranked rightly")
    for label, comparisons in ways.items():
        right = [low.predicted < high.predicted for low, high in distinct_pairs(comparisons)]
        print(f"{label:32}{sum(right):>7,} of {len(right):,} ({sum(right) / len(right):.1%})")


def speed(study, bare):
    shipped = {name: load_engine(name) for name in study.starts}
    refitted = study.fitted(study.samples)
    same = all(refitted[name].gpu == shipped[name].gpu for name in shipped)
    print(f"{len(study.samples):,} rows. A fresh fit gives the shipped constants: {same}.")
    large, small = (
        [sample for sample in study.samples if table_of(sample) == name]
        for name in (LARGE_CARDS, SMALL_CARDS)
    )

    def card(each):
        return each.measurement.card

    def source(each):
        return each.measurement.dataset

    def model(each):
        return each.measurement.options.model.source

    def left_out(study, samples, key):
        """Predict each group of `samples` by a fit to every other row of the study."""
        comparisons = []
        for group in dict.fromkeys(map(key, samples)):
            engines = study.fitted([sample for sample in study.samples if key(sample) != group])
            comparisons += compared([s for s in samples if key(s) == group], engines)
        return comparisons

    large_ways = {
        "priors alone": compared(large, study.starts),
        "in sample": compared(large, shipped),
        "card left out": left_out(study, large, card),
        "model left out": left_out(study, large, model),
    }
    print_errors(LARGE_CARDS, large_ways, [card, lambda each: each.measurement.engine])
    print_ranking(large_ways)
    bare_small = [sample for sample in bare.samples if table_of(sample) == SMALL_CARDS]
    small_ways = {
        "in sample": compared(small, shipped),
        "source left out": left_out(study, small, source),
        "all left out": left_out(study, small, table_of),
        "source, no notes": left_out(bare, bare_small, source),
    }
    print_errors(SMALL_CARDS, small_ways, [source])
    print_ranking(small_ways)
    return large_ways["card left out"] + small_ways["source left out"]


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
        for card, marker in zip(cards, cycle("osD^vP<>X*")):
            own = [each for each in points if each.measurement.card == card]
            measured, predicted = [c.measured for c in own], [c.predicted for c in own]
            axis.scatter(measured, predicted, 9, marker=marker, alpha=0.6, lw=0, label=card)
        result = score(points)
        errors = format_error(result.speed or result.ttft_under_load)
        axis.set_title(f"{title}\nmedian / p90 error {errors}", fontsize=10)
        axis.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
        axis.set(xlabel="measured", ylabel="predicted")
    entries = axes[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False, markerscale=2)
    figure.suptitle("Each run predicted by a fit that left out its card, or its rig")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument(
        "--plot", type=Path, default=Path(__file__).parents[1] / "docs/accuracy.png"
    )
    parser.add_argument(
        "--write-profiles", action="store_true", help="refit the built-in engine profiles"
    )
    arguments = parser.parse_args()
    study, bare = read_studies(arguments.data)
    if arguments.write_profiles:
        write_profiles(study)
        return
    plot(speed(study, bare), arguments.plot)
    memory(arguments.data)
    second_opinion(arguments.data)


if __name__ == "__main__":
    main()
