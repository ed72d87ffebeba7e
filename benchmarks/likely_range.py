"""How often a measured throughput falls in the likely range, for rows that the fit did not see.

    python benchmarks/likely_range.py DATA_FOLDER

DATA_FOLDER holds measured/speed.csv, measured/speed_small_cards.csv and models/. Each source is
left out in turn. The constants, and the list of what was measured, come from the other sources
alone. The one held-out error that sets the range's width is the shipped profile's.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from accuracy import read_studies

from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.calibration.calibrate import shared_evidence
from mixfleet.planner.calibration.evidence import likely_factor, uniform_features
from mixfleet.planner.calibration.fit import predict

FIGURE = "output_tokens_per_s"


def outcomes(study, source):
    """For each throughput of a source: measured / predicted, the range's factor, and its gaps."""
    rest = [sample for sample in study.samples if sample.measurement.dataset != source]
    engines = {}
    for name, engine in study.fitted(rest).items():
        evidence = shared_evidence(name, rest, "the other sources")
        held_out = load_engine(name).gpu_evidence.held_out
        engines[name] = replace(engine, gpu_evidence=replace(evidence, held_out=held_out))
    for sample in study.samples:
        if sample.measurement.dataset == source and FIGURE in sample.measurement.figures:
            engine, replica = engines[sample.engine], sample.resolved.replica
            factor, unmeasured = likely_factor(engine, [replica.card], uniform_features(replica))
            predicted = predict(sample, engine).get(FIGURE)
            ratio = sample.measurement.figures[FIGURE] / predicted if predicted else float("inf")
            yield ratio, factor, unmeasured


def show(label, rows):
    below = fmean(ratio < 1 / factor for ratio, factor, _ in rows)
    above = fmean(ratio > factor for ratio, factor, _ in rows)
    width = median(factor for _, factor, _ in rows)
    shares = f"{1 - below - above:>8.0%}{below:>8.0%}{above:>8.0%}"
    print(f"{label:28}{len(rows):>6}{shares}{width:>8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    study, _ = read_studies(parser.parse_args().data)
    sources = [s.measurement.dataset for s in study.samples if FIGURE in s.measurement.figures]
    print(f"{'Left out':28}{'rows':>6}{'inside':>8}{'below':>8}{'above':>8}{'factor':>8}")
    groups = defaultdict(list)
    for source in dict.fromkeys(sources):
        show(source, rows := list(outcomes(study, source)))
        for row in rows:
            groups["All"].append(row)
            groups["Something unmeasured" if row[2] else "Nothing unmeasured"].append(row)
    print()
    for label in sorted(groups):
        show(label, groups[label])


if __name__ == "__main__":
    main()
