import json
import math
from dataclasses import replace
from random import Random

import pytest
from hybrid_models import GPT_OSS_120B, QWEN_27B_FP8_WITH_VISION
from simulated_fleets import ENGINE, MODEL, fleet_of, limits, place, run_of
from small_fleets import EXPERTS, write_model
from typer.testing import CliRunner

from mixfleet.api.cli.app import app
from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.engines import engine_names
from mixfleet.planner.estimate.estimate import estimate
from mixfleet.planner.models.sizes import kv_bytes_per_token, weight_bytes
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.simulator.arrivals import AllAtOnce
from mixfleet.planner.workload.workload import Workload

GIB = 2**30
LLAMA_70B = load_model("meta-llama/Llama-3.1-70B")


def small(**flags):
    return estimate(**{"model": MODEL, "card": "L40S", "engine": "vllm", **flags})


@pytest.mark.parametrize(
    ("pp", "clients", "prompt", "answer"),
    [
        (1, 1, 5000, 20),
        (2, 1, 5000, 20),
        (1, 8, 1024, 64),
        (1, 48, 512, 64),
        (1, 16, 512, 2),  # bound by prefill
        (1, 60, 4096, 16),  # and by the cache
        (1, None, 64, 32),
        (2, 32, 1024, 64),
        (4, 32, 1024, 64),
    ],
)
def test_counted_steps_agree_with_the_simulator(pp, clients, prompt, answer):
    lengths = {"input_tokens": prompt, "output_tokens": answer}
    counted = small(engine="native", pp=pp, concurrency=clients, **lengths)
    fleet = fleet_of(2, "4x L40S")
    held = limits(256, 2048, 8192, counted.kv_tokens, pp)
    replica = place(fleet, [f"h-0/{index}" for index in range(pp)], held)
    # Real answers differ a little in length, so that clients drift apart. The simulated run
    # also ends with a thinning batch, which costs it a twentieth of its throughput.
    varied = tuple((prompt, round(answer * (0.8 + 0.04 * step))) for step in range(11))
    requests = 10 * clients if clients else counted.requests
    load = AllAtOnce(Workload(**lengths, lengths=varied), requests, clients)
    run = run_of(fleet, [replica], load)
    assert counted.output_tokens_per_s == pytest.approx(run.output_tokens_per_s, rel=0.12)
    assert counted.itl_ms == pytest.approx(run.tpot_ms_mean, rel=0.12)
    assert counted.ttft_ms == pytest.approx(run.ttft_ms_mean, rel=0.3)


def test_any_load_gets_finite_figures_that_obey_littles_law():
    rng = Random(0)
    for _ in range(300):
        flags = {
            "engine": rng.choice(engine_names()),
            "tp": rng.choice([1, 2, 8]),
            "pp": rng.choice([1, 1, 3]),
            "input_tokens": rng.choice([1, 100, 3000, 30000]),
            "output_tokens": rng.choice([1, 2, 50, 4000]),
            "concurrency": rng.choice([1, 2, 30, 5000]),
            "max_batch_tokens": rng.choice([None, None, 1, 300]),
        }
        result = small(**flags)
        assert all(0 < value < math.inf for value in (result.ttft_ms, result.itl_ms)), flags
        latency_s = (result.ttft_ms + (flags["output_tokens"] - 1) * result.itl_ms) / 1e3
        in_flight = result.output_tokens_per_s / flags["output_tokens"] * latency_s
        assert in_flight == pytest.approx(flags["concurrency"], rel=0.02), flags


@pytest.mark.parametrize("engine", engine_names())
def test_one_client_is_a_static_batch_of_one(engine):
    client, batch = (small(engine=engine, concurrency=1, static=flag) for flag in (False, True))
    for figure in ("ttft_ms", "itl_ms", "output_tokens_per_s"):
        assert getattr(client, figure) == pytest.approx(getattr(batch, figure))


def test_a_static_batch_beyond_the_cache_runs_in_waves():
    flags = {"engine": "trtllm", "input_tokens": 8000, "static": True}
    full = small(concurrency=1000, **flags).running
    one, two = (small(concurrency=waves * full, **flags) for waves in (1, 2))
    assert (one.kv_limited, two.kv_limited) == (False, True)
    assert two.output_tokens_per_s == pytest.approx(one.output_tokens_per_s)
    assert two.ttft_ms == pytest.approx(2 * one.ttft_ms + 255 * one.itl_ms)


@pytest.mark.parametrize(
    ("engine", "layers"),
    [("vllm", (7, 7, 7, 8, 7)), ("trtllm", (8, 7, 7, 7, 7)), ("sglang", (7, 7, 7, 7, 8))],
)
def test_layers_split_as_the_engine_splits_them(engine, layers):
    result = small(engine=engine, pp=5)
    assert result.layers_per_stage == layers
    assert sum(result.weights_bytes_per_rank) == weight_bytes(MODEL.architecture)


def test_memory_matches_what_vllm_logged_on_twelve_l40s():
    """The figures are from Tandemn's published start-up log."""
    flags = {"memory_utilization": 0.85, "max_context": 2559, "max_batch_tokens": 8192}
    result = small(model=LLAMA_70B, tp=4, pp=3, hosts=3, **flags)
    gib = [size / GIB for size in result.weights_bytes_per_rank]
    assert gib == pytest.approx([11.28, 10.79, 10.88], rel=0.01)
    assert result.kv_tokens == pytest.approx(997_424, rel=0.05)


def test_the_pool_gets_every_further_byte_and_bounds_the_context():
    low, high = small(memory_utilization=0.5), small(memory_utilization=0.9)
    gained_bytes = (high.kv_tokens - low.kv_tokens) * kv_bytes_per_token(MODEL.architecture)
    assert gained_bytes / GIB == pytest.approx(0.4 * 44.3, rel=0.01)
    assert small(kv="FP8").kv_tokens == pytest.approx(2 * high.kv_tokens, rel=0.02)
    pool = small(memory_utilization=0.45).kv_tokens
    assert small(memory_utilization=0.45, max_context=pool).fits
    assert "no room" in small(memory_utilization=0.45, max_context=pool + 1).reason


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"input_tokens": 40_704}, None),
        ({"input_tokens": 40_705}, "40,961 tokens is longer than the model's context of 40,960"),
        ({"max_context": 40_961}, "40,961 tokens is longer than the model's context of 40,960"),
        ({"max_context": 1279}, "1,280 tokens is longer than --max-context"),
    ],
)
def test_a_request_beyond_the_context_does_not_fit_whatever_the_memory(flags, reason):
    result = small(**flags)
    assert (result.fits, result.reason) == (not reason, reason and f"a request of {reason}")
    assert result.output_tokens_per_s > 0


def test_a_renamed_native_profile_still_warns_of_a_model_that_it_cannot_serve():
    result = small(model="openai/gpt-oss-20b", engine=replace(ENGINE, name="ours"))
    assert result.notes[0].startswith("This cannot be served")


def test_a_quantized_checkpoint_keeps_its_format():
    result = small(model="Qwen/Qwen3-32B-FP8")
    assert (result.weights, result.fits) == ("fp8", True)
    assert not small(model="Qwen/Qwen3-32B").fits


def test_tp_across_hosts_pays_for_the_network():
    near, far = (small(tp=2, hosts=hosts, concurrency=1) for hosts in (1, 2))
    assert far.ttft_ms > 5 * near.ttft_ms
    assert "Every all-reduce crosses a network of 10 Gbit/s." in far.notes
    assert small(tp=2, hosts=2, concurrency=1, network="100 Gbit/s").ttft_ms < far.ttft_ms / 3


def test_only_native_splits_heads_unevenly():
    assert small(engine="native", tp=3).fits
    with pytest.raises(InputError, match="Choose tp from 1, 2, 4, 8, 16, 32"):
        small(tp=3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp": 0}, "tp must be from 1"),
        ({"concurrency": 0}, "concurrency must be from 1"),
        ({"pp": 37}, "36 layers"),
        ({"tp": 2, "hosts": 3}, "do not divide among 3 hosts"),
        ({"static": True}, "needs a concurrency"),
        ({"memory_utilization": math.nan}, "at most 1"),
        ({"weights": "fp7"}, "unknown weights format"),
        ({"tp": 2, "link": "nvlink"}, "has no NVLink"),
        ({"card": "T4", "weights": "bf16"}, "no bf16"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        small(**flags)


@pytest.mark.parametrize(("card", "fits"), [("H200", True), ("A10", False)])
def test_the_command_succeeds_whether_or_not_the_model_fits(card, fits):
    arguments = ["estimate", "--model", "Qwen/Qwen3-32B", "--card", card, "--pp", "2"]
    text, as_json = (CliRunner().invoke(app, arguments + more) for more in ([], ["--json"]))
    assert (text.exit_code, as_json.exit_code) == (0, 0)
    assert ("no room" in text.stdout) != fits
    document = json.loads(as_json.stdout)
    assert (document["fits"], document["kv_tokens"] > 0) == (fits, fits)
    assert len(document["weights_bytes_per_rank"]) == 2
    assert all(bool(document[key]) == fits for key in ("ttft_ms", "itl_ms", "output_tokens_per_s"))


def test_vllm_frees_windows_so_gpt_oss_fits_one_h100_at_its_whole_context(tmp_path):
    flags = {"memory_utilization": 0.95, "max_batch_tokens": 1024, "max_context": 131_072}
    model = write_model(tmp_path, GPT_OSS_120B)
    assert small(model=model, card="H100-SXM", **flags).fits
    every_token = write_model(tmp_path / "full", GPT_OSS_120B, layer_types=["full_attention"] * 36)
    assert not small(model=every_token, card="H100-SXM", **flags).fits


def test_recurrent_state_and_a_vision_encoder_leave_the_pool_of_a_public_log(tmp_path):
    flags = {"memory_utilization": 0.92, "max_batch_tokens": 8192, "max_context": 131_072}
    model = write_model(tmp_path, QWEN_27B_FP8_WITH_VISION)
    result = small(model=model, card="RTX-3090", tp=2, kv="fp8", **flags)
    assert result.kv_tokens == pytest.approx(302_921, rel=0.04)


def test_quantization_groups_that_do_not_divide_are_the_reason_against_a_tp_degree(tmp_path):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    model = write_model(tmp_path, intermediate_size=29_568, quantization_config=awq)
    with pytest.raises(InputError, match=r"231 groups do not divide by 2\. Choose tp from 1, or"):
        small(model=model, tp=2)
    assert small(model=model, tp=2, engine="native").fits


def test_a_what_if_that_the_engine_would_not_start_is_predicted_and_says_so():
    result = small(model="Qwen/Qwen3-0.6B", card="V100-SXM-32GB")
    assert result.output_tokens_per_s > 0
    assert result.notes[0].startswith("This cannot be served: vLLM")
    assert "cannot be served" not in small(model="Qwen/Qwen3-0.6B", card="T4").notes[0]


def test_vllm_pads_a_ranks_part_of_16_bit_experts_on_hopper_and_blackwell(tmp_path):
    model = write_model(tmp_path, EXPERTS, moe_intermediate_size=704)  # 176 columns a rank
    held = [
        small(model=model, card=card, tp=4).weights_bytes_per_rank[0]
        for card in ("A100-SXM-80GB", "H100-SXM", "B200")
    ]
    column_bytes = 5 * 16 * 3 * 2048 * 2
    assert [each - held[0] for each in held[1:]] == [16 * column_bytes, 80 * column_bytes]
