"""The figures of a run, defined as the simulator's are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np

from mixfleet.api.bench.answers import TimedAnswer
from mixfleet.planner.cost.stage import Peaks


@dataclass(frozen=True)
class BenchFigures:
    """Of the requests that succeeded. A figure is None where nothing gives it."""

    requests_per_s: float
    output_tokens_per_s: float
    ttft_ms_p50: float | None
    ttft_ms_p99: float | None
    tpot_ms_p50: float | None
    tpot_ms_p99: float | None
    itl_ms_p50: float | None
    itl_ms_p99: float | None
    mfu: float | None
    tokens_per_gpu_s: float | None
    input_tokens_mean: float | None  # as the endpoint counts them
    output_tokens_mean: float | None
    prefix_hit_rate: float | None
    requests: int  # with those that failed
    failed: int
    errors: dict[str, int]  # how many failed for each cause, the commonest first
    measured_s: float


def measure(
    answers: Sequence[TimedAnswer],
    measured_s: float,
    peaks: Peaks | None = None,
    useful_flops: float | None = None,
) -> BenchFigures:
    good = [answer for answer in answers if not answer.error]
    streams = [answer.token_times_s for answer in good]
    ttft_s = [answer.token_times_s[0] - answer.sent_s for answer in good]
    tpot_s = [(times[-1] - times[0]) / (len(times) - 1) for times in streams if len(times) > 1]
    itl_s = [later - earlier for times in streams for earlier, later in pairwise(times)]
    inputs = [answer.input_tokens for answer in good if answer.input_tokens]
    tokens_per_s = sum(map(len, streams)) / measured_s
    return BenchFigures(
        requests_per_s=len(good) / measured_s,
        output_tokens_per_s=tokens_per_s,
        ttft_ms_p50=_ms_at(ttft_s, 50),
        ttft_ms_p99=_ms_at(ttft_s, 99),
        tpot_ms_p50=_ms_at(tpot_s, 50),
        tpot_ms_p99=_ms_at(tpot_s, 99),
        itl_ms_p50=_ms_at(itl_s, 50),
        itl_ms_p99=_ms_at(itl_s, 99),
        mfu=min(1.0, useful_flops / measured_s / peaks.flops) if peaks and useful_flops else None,
        tokens_per_gpu_s=tokens_per_s / peaks.cards if peaks else None,
        input_tokens_mean=fmean(inputs) if inputs else None,
        output_tokens_mean=fmean(map(len, streams)) if streams else None,
        prefix_hit_rate=sum(a.cached_tokens for a in good) / sum(inputs) if inputs else None,
        requests=len(answers),
        failed=len(answers) - len(good),
        errors=dict(Counter(answer.error for answer in answers if answer.error).most_common()),
        measured_s=measured_s,
    )


def _ms_at(seconds: Sequence[float], percentile: float) -> float | None:
    if not seconds:
        return None
    return 1e3 * float(np.percentile(seconds, percentile, method="inverted_cdf"))
