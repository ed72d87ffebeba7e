"""/metrics over a scripted backend, and the arithmetic of its window."""

from dataclasses import replace

import httpx
import pytest
from serving import (
    ScriptedBackend,
    scrape,
    serve_in_thread,
    small_plan,
    smollm_tokenizer_folder,
    wait_for,
)

from mixfleet.api.http.metrics import WINDOW_S, MetricsSample, Window
from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.executor.types import GenerationError, ReplicaStatus
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.cost.stage import Peaks, peaks_of

IDLE = ReplicaStatus("r0", "ready", 0, 0, 0, 0, 0, (), busy_s={"host/0": 0.0})


@pytest.mark.slow
def test_requests_are_counted_however_they_end():
    backend = ScriptedBackend()
    model = ServedModel("smol", Tokenizer(smollm_tokenizer_folder()), 49152, 128)
    body = {"prompt": [[7] * 20], "max_tokens": 5}
    with serve_in_thread(backend, model) as url:
        route = f"{url}/v1/completions"
        for script in ([100] * 5, [100, 2], [100, GenerationError("lost")]):
            backend.script = script
            httpx.post(route, json=body)
        backend.script = [100, backend.HANG]
        with httpx.stream("POST", route, json=body | {"stream": True}) as response:
            next(lines := response.iter_lines())
            assert scrape(url)["num_requests_running"] == {"r0": 1}
            lines.close()
        wait_for(lambda: scrape(url)["request_success_total"]["abort"])
        backend.totals = {"drafted_tokens": 8, "accepted_tokens": 6}
        metrics = scrape(url)

    assert metrics["request_success_total"] == {"length": 1, "stop": 1, "error": 1, "abort": 1}
    assert (metrics["prompt_tokens_total"], metrics["prompt_tokens_cached_total"]) == (80, 64)
    assert metrics["generation_tokens_total"] == 5 + 2 + 1 + 1
    assert metrics["time_to_first_token_seconds_count"] == 4
    assert metrics["inter_token_latency_seconds_count"] == 4 + 1
    assert metrics["e2e_request_latency_seconds_count"] == 2
    assert metrics["num_requests_waiting"] == metrics["kv_cache_usage_perc"] == {"r0": 0}
    assert metrics["spec_decode_num_accepted_tokens_total"] == {"r0": 6}
    assert metrics["draft_acceptance"] == {"r0": 0.75}
    assert "mean_hand_off_seconds" not in metrics


def test_the_window_gives_rates_and_then_forgets():
    busy = replace(
        IDLE,
        busy_s={"host/0": 4.0},
        useful_flops=500,
        bytes_read=30,
        hand_offs=4,
        hand_off_s=1.0,
        measured_step_s=4.0,
        predicted_step_s=2.0,
    )
    window = Window(Peaks(cards=2, flops=100, bandwidth_bytes_s=10), MetricsSample(0, 0, [IDLE]))
    recent = window.until(MetricsSample(10, 60, [busy]))
    assert (recent.mfu, recent.mbu, recent.tokens_per_gpu_s) == (0.5, 0.3, 3)
    assert (recent.card_busy, recent.draft_acceptance) == ({"host/0": 0.4}, {})
    assert (recent.hand_off_s, recent.step_time_ratio) == ({"r0": 0.25}, {"r0": 2})

    for at_s in range(10, 10 + WINDOW_S):
        window.add(MetricsSample(at_s, 60, [busy]))
    assert window.until(MetricsSample(10 + WINDOW_S, 60, [busy])).mfu > 0
    window.add(MetricsSample(10 + WINDOW_S, 60, [busy]))
    recent = window.until(MetricsSample(11 + WINDOW_S, 60, [busy]))
    assert (recent.mfu, recent.tokens_per_gpu_s, recent.step_time_ratio) == (0, 0, {})


@pytest.mark.slow
def test_peaks_are_in_16_bits_except_on_a_cpu():
    fleet = fleet_from_document({"hosts": [{"name": "host", "cards": ["cpu", "T4"]}]})
    cpu, idle = (card.type for card in fleet.cards.values())
    peaks = peaks_of(fleet, small_plan().replicas)
    assert (peaks.cards, peaks.flops) == (2, cpu.fp32_flops + idle.fp16_flops)
