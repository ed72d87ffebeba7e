import random
import re
from pathlib import Path

import pytest

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet_file.edit import FleetText
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document, parse_fleet

EVERYTHING = Path(__file__).parents[3] / "examples" / "everything.yaml"
# Each mistake is on the last line of what is appended to this.
START = """\
hosts:
  - {name: a, count: 2, cards: 2x L4}
  - name: b
    zone: lab
    cards:
      - L40S
"""
NPU = "memory: 8 GiB, bandwidth: 1 TB/s"

MISTAKES = {
    "netwrok: 10 Gbit/s": "unknown key 'netwrok' in a fleet file. Did you mean 'network'?",
    "network: {bandwidth: 10}": "'10' has no unit",
    "network: {bandwidth:10GbE}": "space after the colon",
    "network: {latency: 1 ms}": "needs 'bandwidth'",
    'name: "\\e[2J"': "remove the control character U+001B",
    '    interface: "eth\\u202e1"': "remove the control character U+202E",
    'card_types: {"a\\ab": {}}': "remove the control character U+0007",
    "hosts: []": "'hosts' is given twice; the first is at f.yaml:1",
    "    Zone: east": "'zone' is given twice; the first is at f.yaml:4",
    "    link: pcei4": "Did you mean 'pcie4'?",
    "    link: PCIe": "needs its generation",
    "    gpus: L4": "Did you mean 'cards'?",
    "    hostname: gpu01": "Did you mean 'address'?",
    "      - {name: L4}": "Did you mean 'type'?",
    "model: Qwen/Qwen3-8B": "'model' belongs under 'defaults'",
    "    address: 10.0.0.1/24": "a host name or IP address",
    "    address: 10.0.0.256": "a host name or IP address",
    "    address: gpu01:22": "no user, port",
    "    address: me@gpu01": "no user, port",
    "pin: [{stages: [{cards: [0, 1]}]}]": "with its host, such as 'a-0/0'",
    "    link: nvlink": "L40S has no NVLink",
    "    count: 0": "whole number of at least 1",
    "    count: 1.000": "whole number",
    "    count: 2.5": "whole number",
    "    count: 2000000": "at most 1,000,000 cards",
    "    address: gpu01\n    count: 2": "cannot share one address",
    "      - L4OS": "Did you mean 'L40S'?",
    "      - A100": "several cards",
    "      - 4": "such as '4x L40S'",
    "   link: pcie4": "check its indentation",
    "      - 0x L4": "no cards",
    "      - 99999x L4": "at most 1,024 cards",
    "      - {memory: 1 GiB}": "a card needs 'type'",
    "      - {type: L4, reserved: 24 GiB}": "leaves nothing of this L4's 22 GiB",
    "      - {type: L4, price: -1}": "number from 0",
    "      - {type: L4, price: nan}": "number from 0",
    "      - {type: L4, price: 0,35}": "a comma ends a value",
    "      - {type: L4, memory: 0 GiB}": "above zero",
    "      - {type: 2x L4, count: 2}": "count is given twice",
    "      - {type: 2x L4, uuid: GPU-1}": "cannot share one uuid",
    "      - {type: L4, uuid: u}\n      - {type: L4, uuid: u}": "uuid 'u' is used twice",
    "      - {type: L4, measured: {tflop: {}}}": "Did you mean 'tflops'?",
    "      - {type: cpu, cores: 8}": "a count goes in 'threads'",
    "      - {type: cpu, cores: [0-2, 2]}": "2 is listed twice",
    "      - {type: cpu, cores: 3-1}": "numbers or ranges",
    "    topology: [{cards: [0, 1], link: pcie5}]": "there is no card 1",
    "    topology: [{cards: [0], link: pcie5}]": "at least two cards",
    "  - {name: a-1, cards: L4}": "'a-1' is used twice; the first is at f.yaml:2",
    "  - {name: x/y, cards: L4}": "without '/'",
    "  - {name: c}": "a host needs 'cards'",
    "  - {cards: []}": "at least one card",
    "  - 4x L4": "the keys of a host (cards)",
    f"card_types: {{x: {{{NPU}}}}}": "card type 'x' needs 'tflops'",
    f"card_types: {{x: {{{NPU}, tflops: 300}}}}": "fp16, bf16",
    f"card_types: {{x: {{{NPU}, tflops: {{int8: 1}}}}}}": "a rate for bf16, fp16 or fp32",
    f"card_types: {{x: {{{NPU}, tflops: {{fp16: 1}}, device: hip}}}}": "rocm or a torch",
    f"card_types: {{x: {{{NPU}, tflops: {{fp16: 1}}, device: AMD}}}}": "rocm or a torch",
    f"card_types: {{x: {{{NPU}, tflops: {{fp16: 1}}, device: cdua}}}}": "rocm or a torch",
    "card_types: {my-npu: {}, My NPU: {}}": "are one name",
    "links: [{between: [default, labb], bandwidth: 1 GB/s}]": "Did you mean 'lab'?",
    "links: [{between: [lab, lab], bandwidth: 1 GB/s}]": "two different zones",
    "links:\n- {between: [default, lab], bandwidth: 1 GB/s}\n"
    "- {between: [lab, default], bandwidth: 1 GB/s}": "linked twice",
    "defaults: {input_token: 5}": "Did you mean 'input_tokens'?",
    "defaults: {tpot: 100}": "no unit",
    "defaults: {ttft: 0 s}": "above zero",
    "defaults: {prefix_hit_rate: 30}": "up to 1",
    "defaults: {percentile: 0.99}": "out of 100",
    "name: !env NAME": "'!env' are not supported",
    "```": "Markdown fence",
    "defaults: {kv: w8a8}": "unknown format 'w8a8'",
    "defaults: {objective: througput}": "Did you mean 'throughput'?",
    "defaults: {advise: maybe}": "true or false",
    "pin: [{stages: []}]": "at least one stage",
    "pin: [{stages: [{cards: [a/0]}]}]": "unknown host 'a' in card 'a/0'. Did you mean",
    "pin: [{stages: [{cards: [a-0/2]}]}]": "That host has 'a-0/0' to 'a-0/1'",
    "pin: [{stages: [{cards: [a-0/0, b/0]}]}]": "must share a host",
    "pin:\n- stages: [{cards: b/0}]\n- stages: [{cards: b/0}]": "twice; the first is at f.yaml:8",
    "pin: [{stages: [{cards: b/0, layers: 0}]}]": "at least 1",
    "pin: [{stages: [{cards: b/0}], role: prefil}]": "Did you mean 'prefill'?",
    "pin: [{stages: [{cards: b/0}], limits: {max_seqs: 1}}]": "Did you mean 'max_sequences'?",
    "pin: [{stages: [{cards: b/0}], weights: bf61}]": "unknown format",
    "\tlink: pcie4": "tab",
    "name: [unclosed": "not valid YAML",
    "name: *nowhere": "no anchor '&nowhere'",
    "name: &loop [*loop]": "no anchor '&loop'",
    "name: a\x07b": "U+0007",
    "name: " + "[" * 30 + "]" * 30: "nested more than 20",
    "---\nname: second": "second YAML document",
}


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: ascii(mistake.strip()[:60]))
def test_a_mistake_gets_its_line_and_cause(mistake):
    text = START + mistake
    with pytest.raises(InputError) as caught:
        parse_fleet(text + "\n", "f.yaml")
    assert str(caught.value).startswith(f"f.yaml:{len(text.splitlines())}: ")
    assert MISTAKES[mistake] in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing\n", "empty"),
        ("name: x", "needs 'hosts'"),
        ("hosts: []", "at least one host"),
        ("- cards: L4", "found a list"),
        ("hosts: {gpu01: {cards: L4}}", "'- name: gpu01'"),
        ('{"format": 1, "model": {}, "replicas": []}', "a saved plan"),
        ("racks: []\nformat: 2", ":2: this fleet file has format 2, .* Upgrade mixfleet"),
    ],
)
def test_files_without_hosts(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_fleet(text)


@pytest.mark.parametrize(
    ("name", "text", "language"),
    [("plan.json", "{bad", "JSON"), ("fleet", '{ "hosts": [', "JSON"), ("f.yaml", "{bad", "YAML")],
)
def test_a_broken_file_is_judged_in_its_own_language(name, text, language):
    with pytest.raises(InputError, match=f"{name}:1: not valid {language}"):
        parse_fleet(text, name)


def test_a_file_of_a_later_format_is_not_edited():
    with pytest.raises(InputError, match="has format 2"):
        FleetText("format: 2\nhosts: []", "f.yaml")


def test_aliases_cannot_expand_without_limit():
    levels = [f"x-{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]" for i in range(1, 10)]
    with pytest.raises(InputError, match="aliases expanded"):
        parse_fleet("\n".join(["x-0: &a0 x", *levels]))


def test_a_mistake_in_a_document_gets_its_path():
    with pytest.raises(InputError, match=re.escape("fleet.hosts[1].cards: unknown card")):
        fleet_from_document({"hosts": [{"cards": "L4"}, {"cards": "L5"}]})
    with pytest.raises(InputError, match="'weights' lists no format"):
        fleet_from_document({"hosts": [{"cards": "L4"}], "defaults": {"weights": []}})


def test_damaged_files_load_or_get_a_line():
    rng = random.Random(0)
    pieces = re.split(r"([\s,:\[\]{}]+)", re.sub(r"#.*", "", EVERYTHING.read_text()))
    junk = ["", "[]", "{}", "~", "0", "-1", "1e999", "[[1]]", "{a: b}", "''", "*x", "\u00b2", "?"]
    refused = 0
    for _ in range(400):
        damaged = list(pieces)
        damaged[rng.randrange(0, len(pieces), 2)] = rng.choice(rng.choice([junk, pieces]))
        try:
            parse_fleet("".join(damaged), "f.yaml")
        except InputError as error:
            assert re.match(r"f\.yaml:\d+: ", str(error))
            refused += 1
    assert refused > 200


def test_a_name_stays_on_one_line():
    assert parse_fleet('name: "lab\\nreboot"\nhosts: [{cards: L4}]').name == "lab reboot"
