"""Whole plans, through the public Python interface."""

import json
import re

import pytest
from small_fleets import DENSE, EXPERTS, LENGTHS, write_model

import mixfleet
from mixfleet import InfeasibleError, InputError
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.plan.file import plan_to_document

pytestmark = [pytest.mark.slow, pytest.mark.simulation_effort(0.2)]

TYPES = """
card_types:
  big: {memory: 4 GiB, bandwidth: 200 GB/s, tflops: {bf16: 10, fp16: 10}}
  small: {memory: 2.3 GiB, bandwidth: 100 GB/s, tflops: {bf16: 5, fp16: 5}}
  old: {memory: 2.1 GiB, bandwidth: 100 GB/s, tflops: {fp16: 5}}
  snail: {memory: 1.7 GiB, bandwidth: 1 GB/s, tflops: {bf16: 0.01}}
  crumb: {memory: 100 MiB, bandwidth: 100 GB/s, tflops: {bf16: 5}}
"""
SHORT = {"input_tokens": 200, "output_tokens": 20, "max_context": 1024}


@pytest.fixture
def plan(tmp_path):
    """Plans a model of about 1 GiB on the hosts given."""

    def planned(text, config=DENSE, lengths=SHORT, **flags):
        flags = {"model": write_model(tmp_path / "model", config), **lengths, **flags}
        return mixfleet.plan(parse_fleet(text + TYPES), **flags)

    return planned


def cards_of(replica):
    return [[rank.id for rank in stage.cards] for stage in replica.stages]


def test_the_same_input_gives_the_same_plan(plan):
    documents = [plan_to_document(plan("hosts: [{cards: [big, small, small]}]")) for _ in range(2)]
    for document in documents:
        del document["solver"]["seconds"]
    assert documents[0] == documents[1]


def test_a_weak_card_is_left_out_with_its_reason(plan):
    made = plan("hosts: [{name: h, cards: [big, snail, crumb]}]", tpot="none")
    reasons = {card.id: card.reason for card in made.idle}
    assert re.search(r"it would slow r0 by \d+%", reasons["h/1"])
    assert reasons["h/2"].startswith("one layer needs")
    assert made.predicted.tokens_per_gpu_s == pytest.approx(made.predicted.output_tokens_per_s / 3)


def test_a_faster_card_takes_more_layers_and_the_ends_pay_for_their_matrices(plan):
    made = plan(
        "hosts: [{name: h, cards: [big, small]}]\npin: [{stages: [{cards: h/0}, {cards: h/1}]}]"
    )
    first, last = made.replicas[0].stages
    assert first.layers[1] > 3
    layer = 2 * (2048 * (2 * 2048 + 2 * 512) + 3 * 2048 * 8192 + 2 * 2048)
    matrix = 2 * 32000 * 2048
    assert first.cards[0].memory.weights_bytes == first.layers[1] * layer + matrix
    assert last.cards[0].memory.weights_bytes == (6 - first.layers[1]) * layer + matrix + 2 * 2048


def test_the_cache_is_as_large_as_the_tightest_rank_allows(plan):
    pin = "pin: [{stages: [{cards: h/0, layers: 1}, {cards: h/1, layers: 5}]}]"
    (replica,) = plan(f"hosts: [{{name: h, cards: [big, small]}}]\n{pin}", lengths=LENGTHS).replicas
    tight = replica.ranks[1].memory
    page_bytes = 16 * 5 * 2 * 512 * 2
    assert tight.kv_bytes == replica.limits.kv_tokens // 16 * page_bytes
    assert 0 <= tight.usable_bytes - tight.used_bytes < page_bytes + 16


def test_a_pin_is_kept_exactly_and_the_other_cards_are_still_placed(plan):
    made = plan("""
hosts: [{name: h, cards: [small, big, big]}, {name: g, cards: [small]}]
pin:
  - limits: {max_sequences: 5, max_batch_tokens: 40, kv_tokens: 2048, microbatches: 3}
    weights: fp16
    stages: [{cards: [g/0], layers: 1}, {cards: [h/0, h/2]}]
""")
    pinned, free = made.replicas
    assert cards_of(pinned) == [["g/0"], ["h/0", "h/2"]]
    assert [stage.layers for stage in pinned.stages] == [(0, 1), (1, 6)]
    assert tuple(vars(pinned.limits).values()) == (5, 40, 1024, 2048, 3)
    assert pinned.weights == "fp16"
    small, big = pinned.stages[1].cards
    assert small.mlp[1] - small.mlp[0] < big.mlp[1] - big.mlp[0]
    assert cards_of(free) == [["h/1"]]


@pytest.mark.parametrize(
    ("pin", "error", "message"),
    [
        ("stages: [{cards: h/0, layers: 2}]", InputError, "have 2 layers, but the model has 6"),
        ("stages: [{cards: h/0, layers: 6}, {cards: h/1}]", InputError, "1 more stages"),
        ("stages: [{cards: [h/0, h/3]}]", InputError, "cannot share a stage"),
        ("stages: [{cards: h/0}], limits: {max_context: 9999}", InputError, "model's limit"),
        ("stages: [{cards: h/0}], limits: {kv_tokens: 64}", InputError, "every request"),
        (
            "stages: [{cards: h/0, layers: 3}, {cards: h/2}]",
            InfeasibleError,
            r"h/2 is \S+ GiB short",
        ),
    ],
)
def test_a_pin_that_cannot_work_is_refused_at_its_line(plan, pin, error, message):
    with pytest.raises(error, match=f"fleet.yaml:2: .*{message}"):
        plan(f"hosts: [{{name: h, cards: [big, small, crumb, cpu]}}]\npin: [{{{pin}}}]")


def test_each_stage_takes_a_format_that_its_cards_run_and_the_plan_says_so(plan):
    stages = "[{cards: h/0}, {cards: h/1}, {cards: h/2}]"
    made = plan(f"hosts: [{{name: h, cards: [big, old, cpu]}}]\npin: [{{stages: {stages}}}]")
    assert [stage.weights for stage in made.replicas[0].stages] == ["bf16", "fp16", "fp32"]
    assert "Stages on old compute in fp16, for lack of fast bf16." in made.notes
    assert "Stages on cpu compute in fp32, for lack of fast bf16." in made.notes


def test_a_format_that_was_asked_for_is_never_swapped(plan):
    made = plan("hosts: [{name: h, cards: [big, old]}]", weights="bf16")
    assert [(c.id, c.reason) for c in made.idle] == [
        ("h/1", "old lacks the formats that were asked for")
    ]


def test_a_model_too_big_says_by_how_much_and_each_remedy_works(plan):
    deep = DENSE | {"num_hidden_layers": 12}
    with pytest.raises(InfeasibleError) as refused:
        plan("hosts: [{cards: [small]}]", deep, engine="native")
    assert re.search(r"it needs 1\.6\d GiB .* \d+ MiB short", str(refused.value))
    (weights,) = re.findall(r"--weights (\w+)", str(refused.value))
    (more,) = re.findall(r"(\d+) more hosts? with 1x small", str(refused.value))
    assert (
        plan("hosts: [{cards: [small]}]", deep, engine="native", weights=weights)
        .replicas[0]
        .weights
        == weights
    )
    assert plan(
        f"hosts: [{{count: {int(more) + 1}, cards: [small]}}]", deep, engine="native"
    ).replicas


def test_weights_keep_to_their_share_of_each_card(plan):
    made = plan("hosts: [{cards: 2x big}]", max_weight_share=0.15)
    assert all(rank.memory.weights_bytes <= 0.15 * 4 * 2**30 for rank in made.replicas[0].ranks)
    with pytest.raises(InfeasibleError, match="no --max-weight-share"):
        plan("hosts: [{cards: big}]", max_weight_share=0.15)


def test_the_default_workload_shrinks_to_a_short_context(plan):
    made = plan("hosts: [{cards: big}]", lengths={}, max_context=256)
    assert made.workload.longest <= 256 == made.replicas[0].limits.max_context


def test_a_flag_wins_over_the_fleet_files_defaults(plan, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("input_tokens,output_tokens\n100,10\n300,30\n5000,10\n")
    text = "defaults: {input_tokens: 50, output_tokens: 5, max_context: 512}\nhosts: [{cards: big}]"
    assert plan(text, lengths={}, output_tokens=7).workload.requests == ((50, 7),)
    traced = plan(text, lengths={}, trace=trace)
    assert sorted(traced.workload.requests) == [(100, 10), (300, 30)]
    assert "33.3% of the trace's requests exceed 512 tokens, and are left out." in traced.notes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"input_tokens": 0}, "--input-tokens"),
        ({"input_tokens": 1020}, "longer than --max-context, 1,024"),
        ({"max_context": 4096}, "the model's limit is 2,048"),
        ({"weights": "bf61"}, "Did you mean 'bf16'"),
        ({"tpot": "100"}, "--tpot"),
        ({"prefix_hit_rate": float("nan")}, "--prefix-hit-rate"),
        ({"objective": "cost"}, "needs --rate"),
        ({"engine": "vlm"}, "Did you mean 'vllm'"),
        ({"speculate": "Qwen/Qwen3-0.6B"}, "vocabulary"),
        ({"modle": "x"}, "Did you mean 'model'"),
    ],
)
def test_a_bad_flag_is_named(plan, flags, message):
    with pytest.raises(InputError, match=message):
        plan("hosts: [{cards: big}]", **flags)


def test_vllm_gets_only_layouts_that_it_can_run(plan):
    made = plan("hosts: [{cards: [big, small, small]}, {cards: 2x small}]", EXPERTS, engine="vllm")
    for replica in made.replicas:
        assert len({len(stage.cards) for stage in replica.stages}) == 1
        assert len({rank.heads[1] - rank.heads[0] for rank in replica.ranks}) == 1
        hosts = [rank.id.split("/")[0] for rank in replica.ranks]
        assert len({hosts.count(host) for host in hosts}) == 1


def test_a_saved_plan_stands_alone(plan, tmp_path):
    made = plan("hosts: [{cards: [big, small, crumb]}]")
    mixfleet.save_plan(made, tmp_path / "plan.json")
    (tmp_path / "model" / "config.json").unlink()
    loaded = mixfleet.load_plan(tmp_path / "plan.json")
    assert loaded.replicas == made.replicas
    assert plan_to_document(loaded) == json.loads((tmp_path / "plan.json").read_text())
    assert mixfleet.simulate(loaded, requests=50).output_tokens_per_s > 0


def test_a_shared_prefix_makes_room_for_more_requests(plan):
    lengths = {"input_tokens": 900, "output_tokens": 50, "max_context": 1024}
    alone, shared = (
        plan("hosts: [{cards: small}]", lengths=lengths, prefix_hit_rate=rate).replicas[0].limits
        for rate in (0, 0.9)
    )
    assert shared.max_sequences > 3 * alone.max_sequences


def test_a_pinned_phase_gets_a_partner_and_baselines_that_use_its_cards(plan):
    text = "hosts: [{name: h, cards: 2x big}]\npin: [{role: decode, stages: [{cards: h/0}]}]"
    made = plan(text, output_tokens=1)
    assert [replica.role for replica in made.replicas] == ["decode", "prefill"]
    assert made.baselines["obvious"].layout == "2 x (big)"
    with pytest.raises(InputError, match=r"fleet\.yaml:2: a decode replica needs split phases"):
        plan(text, disaggregate="never")


def test_a_tight_pin_gives_more_of_the_mlp_to_the_card_with_fewer_heads():
    pin = "pin: [{stages: [{cards: [h/0, h/1, h/2]}]}]"
    card = "{memory: 24.7 GiB, bandwidth: 936 GB/s, tflops: {bf16: 71}}"
    fleet = parse_fleet(
        f"hosts: [{{name: h, cards: 3x tight}}]\n{pin}\ncard_types: {{tight: {card}}}"
    )
    made = mixfleet.plan(fleet, model="Qwen/Qwen3-32B", max_context=2048, output_tokens=20)
    first, _, last = made.replicas[0].ranks
    assert (first.kv_heads, last.kv_heads) == ((0, 3), (6, 8))
    assert last.mlp[1] - last.mlp[0] > first.mlp[1] - first.mlp[0]
