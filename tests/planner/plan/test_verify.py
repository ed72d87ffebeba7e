"""A plan that was edited into something false is refused when it is loaded."""

import copy
import json
from random import Random

import pytest
from small_fleets import write_model

import mixfleet
from mixfleet import InputError
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.plan.file import is_plan_file, plan_from_document, plan_to_document

FLEET = """
hosts: [{name: a, cards: 3x L4}, {name: b, cards: [L4, {type: L4, memory: 10 MiB}]}]
pin:
  - {limits: {max_sequences: 8}, stages: [{cards: [a/0, a/1], layers: 4}, {cards: b/0, layers: 2}]}
  - {limits: {max_sequences: 8}, stages: [{cards: a/2}]}
"""
RANK = "replicas.0.stages.0.cards.1"


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"))
    made = mixfleet.plan(parse_fleet(FLEET), model=model, input_tokens=100, output_tokens=10)
    return plan_to_document(made)


def edited(document, path, value):
    node = changed = copy.deepcopy(document)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        node = node[key]
    node[last] = value
    return changed


def test_the_plan_as_written_is_sound(document):
    assert len(plan_from_document(document).replicas) == 2


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("replicas.0.stages.1.layers", [5, 6], "each of the 6 layers once"),
        ("replicas.0.stages.1.layers", [3, 6], "each of the 6 layers once"),
        ("replicas.1.stages.0.layers", [0, 7], "each of the 6 layers once"),
        (f"{RANK}.id", "a/2", "a/2 is listed 2 times"),
        (f"{RANK}.id", "z/0", "z/0 is not in the fleet"),
        (f"{RANK}.type", "H200", "not of type H200"),
        (f"{RANK}.heads", [9, 16], "do not divide 'heads'"),
        (f"{RANK}.kv_heads", [0, 2], "KV heads that its query heads read"),
        (f"{RANK}.mlp", [4096, 8000], "do not divide 'mlp'"),
        (f"{RANK}.memory.usable_bytes", 10**12, "but has"),
        (f"{RANK}.memory.kv_bytes", 10**12, "over its memory"),
        (f"{RANK}.memory.weights_bytes", 1000, "for weights, but needs"),
        (f"{RANK}.memory.workspace_bytes", 0, "for workspace, but needs"),
        ("replicas.0.limits.kv_tokens", 16 * 10**7, "for KV, but needs"),
        ("replicas.0.limits.max_batch_tokens", 10**5, "for workspace, but needs"),
        ("replicas.0.limits.max_context", 4096, "the model's 2,048"),
        ("replicas.0.limits.microbatches", 0, "must be positive"),
        ("replicas.0.weights", "int8", "does not have the replica's formats"),
        ("replicas.0.stages.0.kv", "fp4", "unknown format"),
        ("replicas.0.share", 5, "add up to"),
        ("replicas.0.role", "prefill", "must hand off"),
        ("replicas.1.name", "r0", "same name"),
        ("idle", [], "b/1 is neither used nor idle"),
        ("replicas.0.limits", {}, "replicas.0.limits.max_sequences"),
        ("workload.output_tokens", 0, "lengths of at least 1"),
        ("engine", "vllm", "must be 'native'"),
        ("format", 3, "this plan has format 3, .* Upgrade mixfleet"),
        ("format", True, "not a plan"),
    ],
)
def test_a_false_plan_is_refused(document, path, value, message):
    with pytest.raises(InputError, match=message):
        plan_from_document(edited(document, path, value))


def test_a_stage_may_not_span_hosts(document):
    swapped = edited(edited(document, f"{RANK}.id", "b/0"), "replicas.0.stages.1.cards.0.id", "a/1")
    with pytest.raises(InputError, match="differ in host"):
        plan_from_document(swapped)


def paths(node, prefix=""):
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        yield f"{prefix}{key}"
        if isinstance(child, dict | list):
            yield from paths(child, f"{prefix}{key}.")


def test_no_edit_gets_past_as_anything_but_an_input_error(document):
    rng, every, refused = Random(0), list(paths(document)), 0
    for _ in range(400):
        junk = rng.choice([None, -1, 0, 1e30, "x", [], {}, [1, 2], [[]], True])
        try:
            plan_from_document(edited(document, rng.choice(every), junk))
        except InputError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hosts: []", "run `mixfleet plan` first"),
        ('{"format": 1,', ":1: not valid JSON"),
        ("{bad", ":1: not valid JSON"),
        ('{"for', "string starting at column 2"),
        ('{"format": 1, "hosts": []}', "not a plan"),
        ('{"format": 1, "price": 1e999}', "1e999 is not a number"),
        pytest.param('{"format": ' + "9" * 5000 + "}", "is not a number", id="long"),
        ("[]", "not a plan"),
    ],
)
def test_a_file_that_is_no_plan_is_named(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(InputError, match=f"plan.json.*{message}"):
        mixfleet.load_plan(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("text", "is_plan"),
    [
        ('{"format": 2, "replicas": []}', True),
        ('{\n  "format": 1,\n  "model": {"sou', True),
        ('{"format": 1, "hosts": [{"name": "replicas", "cards": "L4"}]}', False),
        ("format: 1\nhosts: [{cards: L4}]", False),
    ],
)
def test_a_plan_is_told_from_a_fleet_file(tmp_path, text, is_plan):
    (tmp_path / "file").write_text(text)
    assert is_plan_file(tmp_path / "file") == is_plan


def test_a_plan_saved_on_windows_loads(document, tmp_path):
    text = json.dumps(document, indent=1).replace("\n", "\r\n")
    (tmp_path / "plan.json").write_bytes(text.encode("utf-16"))
    assert mixfleet.load_plan(tmp_path / "plan.json").replicas[0].name == "r0"
