import json
from dataclasses import replace

import pytest

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import (
    ErrorSpread,
    Evidence,
    accuracy_notes,
    engine_from_document,
    engine_names,
    engine_to_document,
    engine_to_yaml,
    load_engine,
)


def notes(engine, *cards):
    return " ".join(accuracy_notes(engine, map(card_type, cards)))


@pytest.mark.parametrize("name", engine_names())
def test_a_profile_survives_json_and_yaml(name, tmp_path):
    engine = load_engine(name.upper())
    assert engine.name == name
    assert engine_from_document(json.loads(json.dumps(engine_to_document(engine)))) == engine
    (tmp_path / "saved").write_text(engine_to_yaml(engine))
    assert load_engine(tmp_path / "saved") == engine


@pytest.mark.parametrize("name", engine_names())
def test_no_shipped_profile_beats_a_cards_peak(name):
    constants = vars(load_engine(name).gpu)
    assert all(value <= 1 for key, value in constants.items() if key.endswith("_efficiency"))


def test_native_borrows_vllms_gpu_constants_and_says_so():
    native, vllm = load_engine("native"), load_engine("vllm")
    assert (native.gpu, native.fused_weights) == (vllm.gpu, vllm.fused_weights)
    assert (native.layout, vllm.layout) == ("free", "uniform")
    assert "never been measured on a GPU" in notes(native, "H100-SXM")
    assert "GPU" not in notes(native, "cpu")


def test_a_file_need_give_only_what_differs_from_its_base(tmp_path):
    (tmp_path / "mine.yaml").write_text("Format: 1\nBase: vLLM\ngpu: {step-overhead-s: 2e-3}\n")
    vllm = load_engine("vllm")
    expected = replace(vllm, gpu=replace(vllm.gpu, step_overhead_s=0.002))
    mine = load_engine(tmp_path / "mine.yaml")
    assert replace(mine, gpu_evidence=vllm.gpu_evidence) == expected
    assert accuracy_notes(mine, [card_type("L4")]) == [
        "GPU speeds are those of vllm, with constants set by hand."
    ]


@pytest.mark.parametrize(
    ("base", "name", "server", "eager"),
    [
        ("vllm", "ours-eager", "vllm", False),
        ("vllm-eager", "ours", "vllm", True),
        ("vllm-2024", "old-vllm", "none", False),
        ("sglang", "faster-than-vllm", "none", False),
        ("native", "ours", "native", False),
    ],
)
def test_a_profiles_name_does_not_decide_what_serves_it(base, name, server, eager):
    engine = engine_from_document({"format": 1, "base": base, "name": name})
    assert (engine.server, engine.eager) == (server, eager)


def test_notes_give_the_error_that_suits_the_cards():
    evidence = Evidence(
        provenance="From a test.",
        cards=("H200",),
        related_cards=("L40S",),
        in_sample=ErrorSpread(0.05, 0.2),
        held_out=ErrorSpread(0.1, 0.4),
        held_out_by="card",
    )
    engine = replace(load_engine("vllm"), gpu_evidence=evidence)
    assert "extrapolated" not in notes(engine, "H200")
    assert "within 5%, and nine in ten within 20%" in notes(engine, "H200")
    mixed = notes(engine, "H200", "L40S", "A10", "A10")
    assert "extrapolated for A10, L40S (measured only on other engines)." in mixed
    assert "within 10%, and nine in ten within 40%" in mixed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hosts: []", ":1: not an engine profile"),
        ("format: 2\nbase: vllm", ":1: this engine profile has format 2, .* Upgrade"),
        ("format: 1\nbase: vlm", ":2: unknown base engine 'vlm'. Did you mean 'vllm'"),
        ("format: 1\nname: mine", "needs 'layout'"),
        ("format: 1\nbase: vllm\ngpu:\n  kv_eficiency: 1", ":4: unknown key .* 'kv_efficiency'"),
        ("format: 1\nbase: vllm\ngpu:\n  kv_efficiency: 0", ":4: .* above 0"),
        ("format: 1\nbase: vllm\ngpu:\n  launch_s: .nan", ":4: 'launch_s' needs a number"),
        ("format: 1\nbase: vllm\nfused_weights: {int-8: 8}", ":3: unknown key .* 'int8'"),
        ("format: 1\nbase: vllm\nmemory: {utilization: 90}", ":3: .* up to 1"),
        ("format: 1\nbase: vllm\nbatching: {max_sequences: 0.5}", ":3: .* whole number"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_engine(tmp_path / "mine.yaml")


@pytest.mark.parametrize(("typed", "message"), [("sglnag", "'sglang'"), ("x.yaml", "no such file")])
def test_an_unknown_engine_is_explained(typed, message):
    with pytest.raises(InputError, match=message):
        load_engine(typed)
