"""`mixfleet probe --from`: reading saved nvidia-smi output, and adding it to a fleet file."""

import json
import re
from pathlib import Path
from random import Random

import pytest
import yaml
from nvidia_smi import LISTING, QUERY, REPORT, UUIDS, paths, probe, saved, topology

from mixfleet import InputError, load_fleet
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet

MIB = 2**20
PAIR = topology(paths(2, "PHB"))
PUBLIC = Path(__file__).parents[4] / "shared/data/nvidia-smi"


def host_from(folder, *texts, flags=()):
    return parse_fleet(probe("--from", *saved(folder, *texts), *flags)["fleet_file"]).hosts[0]


@pytest.mark.parametrize(
    "texts",
    [
        [QUERY],
        [REPORT],
        [QUERY.replace(" MiB,", ",")],
        [QUERY.replace(", ", ";").replace("46068", "46 068")],
        [QUERY.replace("\n", "\r\n").encode("utf-16")],
        [QUERY + QUERY],
        [f"me@box:~$ nvidia-smi -q -x\n{REPORT}me@box:~$ "],
        [f"$ nvidia-smi --query-gpu=index,name --format=csv\n{QUERY}$ nvidia-smi topo -m\n{PAIR}"],
        [LISTING.replace(")", ")  <- noted by hand"), PAIR, REPORT],
    ],
    ids=["csv", "xml", "nounits", "sheet", "powershell", "log", "paste", "session", "files"],
)
def test_every_form_gives_the_same_host(texts, tmp_path):
    host = host_from(tmp_path, *texts)
    assert [(card.id, card.type.name, card.uuid) for card in host.cards] == [
        ("box/0", "L40S", UUIDS[0]),
        ("box/1", "RTX-3090", UUIDS[1]),
    ]
    assert [card.type.memory_bytes / MIB for card in host.cards] == [46068 - 600, 24576 - 320]
    assert host.link.kind == "pcie"
    assert host.link.bandwidth_bytes_s == pytest.approx(15.75e9 / 4, rel=0.01)


def test_a_query_with_no_header_is_read_by_the_look_of_its_values(tmp_path):
    text = "0, NVIDIA GeForce RTX 4090, 00000000:01:00.0, 12 MiB, 49140 MiB, 48500 MiB, 8.9\n"
    (card,) = host_from(tmp_path, text).cards
    assert card.type.name == "RTX-4090"
    assert 0.95 < card.type.memory_bytes / (49140 * MIB) < 1  # a refitted board, not the profile's


def test_a_listing_leaves_memory_to_the_profiles_and_says_so(tmp_path):
    text = probe("--from", *saved(tmp_path, LISTING))["fleet_file"]
    assert parse_fleet(text).cards["box/0"].type == card_type("L40S")
    assert "# Its memory was not read" in text
    assert "# No topology was read" in text


@pytest.mark.parametrize(
    "form", [str, lambda text: text.expandtabs(3), lambda text: text.replace("\x1b", "")]
)
def test_a_topology_survives_pasting(form, tmp_path):
    rng = Random(0)
    for count in (1, 2, 5, 10):
        kinds = rng.sample(["NV1", "NV12", "PIX", "PXB", "PHB", "NODE"], 4)
        groups = {kind: [rng.choices("0123456789", k=4)] for kind in kinds}
        matrix = paths(count, "SYS", **groups)
        document = probe(
            "--from", *saved(tmp_path, form(topology(matrix))), "--card", "V100-SXM-32GB"
        )
        assert document["hosts"][0]["paths"] == list(map(list, matrix))
        assert len(parse_fleet(document["fleet_file"]).cards) == count


def test_mig_slices_are_one_card_of_the_largest_slice_with_a_warning(tmp_path):
    slices = "".join(f"  MIG {size} Device  0: (UUID: MIG-1)\n" for size in ("3g.40gb", "1g.10gb"))
    document = probe("--from", *saved(tmp_path, f"GPU 0: NVIDIA H100 80GB HBM3\n{slices}"))
    (card,) = parse_fleet(document["fleet_file"]).cards.values()
    assert 36 < card.type.memory_bytes / 2**30 < 40
    assert card.type.bandwidth_bytes_s == pytest.approx(3350e9 / 2, rel=0.1)
    assert "MIG cuts it into slices" in document["warnings"][0]


def test_an_unknown_card_gets_blanks_to_fill_in_and_no_guess(tmp_path):
    fleet, files = tmp_path / "fleet.yaml", saved(tmp_path, "name, memory.total\nNVIDIA Z9, 9000")
    assert "'NVIDIA Z9' has no profile" in probe("--from", *files, "-o", fleet)["warnings"][0]
    with pytest.raises(InputError, match="bandwidth"):
        load_fleet(fleet)
    text = fleet.read_text().replace("bandwidth:\n", "bandwidth: 900 GB/s\n")
    fleet.write_text(text.replace("tflops:\n", "tflops: {fp16: 70}\n"))
    assert not probe("--from", *files, "-o", fleet, "--name", "second")["warnings"]
    assert [card.type.fp16_flops for card in load_fleet(fleet).cards.values()] == [70e12] * 2


@pytest.mark.parametrize(
    "before",
    [
        "# Ours.\nhosts:\n  - cards: L4  # rack 2\n\n# Below.\ndefaults: {input_tokens: 9}\n",
        "defaults:\n    input_tokens: 9\nhosts:\n-   cards:\n    - L4",
        "hosts: [{cards: L4}]  # rack 2\ndefaults: {input_tokens: 9}\n",
        '{"hosts": [{"cards": "L4"}], "defaults": {"input_tokens": 9}}\n',
        "x-small: &small {cards: L4}\nhosts:\n  - <<: *small\ndefaults: {input_tokens: 9}\n",
    ],
)
def test_adding_a_host_keeps_what_was_typed_in_its_order(before, tmp_path):
    fleet = tmp_path / "fleet.yaml"
    fleet.write_text(before)
    probe("--from", *saved(tmp_path, QUERY), "-o", fleet)
    after = iter(fleet.read_text())
    assert all(character in after for character in before if not character.isspace())
    assert list(load_fleet(fleet).cards) == ["host0/0", "box/0", "box/1"]
    assert load_fleet(fleet).defaults == {"input_tokens": 9}


@pytest.mark.parametrize("flow", [False, True])
def test_replacing_keeps_the_hosts_place_and_site_and_says_what_it_drops(flow, tmp_path):
    fleet, files = tmp_path / "fleet.yaml", saved(tmp_path, QUERY)
    old = {"name": "box", "zone": "lab", "nic": "1 Gbit/s", "cards": [{"type": "T4", "price": 1}]}
    before = yaml.dump({"hosts": [old, {"cards": "L4"}]}, default_flow_style=flow)
    fleet.write_text(before)
    with pytest.raises(InputError, match=r"already has a host 'box'.*--replace"):
        probe("--from", *files, "-o", fleet)
    assert fleet.read_text() == before
    assert "gave 'price'" in probe("--from", *files, "-o", fleet, "--replace")["warnings"][0]
    assert not probe("--from", *files, "-o", fleet, "--replace")["warnings"]
    assert "Warning" not in fleet.read_text()
    box, other = load_fleet(fleet).hosts
    assert (box.zone, box.nic.bandwidth_bytes_s, other.name) == ("lab", 1e9 / 8, "host1")
    assert [card.uuid for card in box.cards] == UUIDS


def test_the_same_cards_under_a_second_name_get_a_warning_and_a_file_that_loads(tmp_path):
    fleet, files = tmp_path / "fleet.yaml", saved(tmp_path, QUERY)
    probe("--from", *files, "-o", fleet)
    (warning,) = probe("--from", *files, "-o", fleet, "--name", "twin")["warnings"]
    assert f"{UUIDS[0]} is already in the file" in warning
    assert len(load_fleet(fleet).cards) == 4


@pytest.mark.parametrize(
    "before", ["Dear diary", "services: {web: {}}", "hosts: [", "hosts: [{name: b, count: 2}]"]
)
def test_a_file_that_cannot_take_the_host_is_left_alone(before, tmp_path):
    (fleet := tmp_path / "fleet.yaml").write_text(before)
    with pytest.raises(InputError):
        probe("--from", *saved(tmp_path, QUERY), "-o", fleet, "--name", "b-1")
    assert fleet.read_text() == before


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([""], "names no card and has no topology"),
        (["NVIDIA-SMI has failed because it has no driver"], "a failure of nvidia-smi: NVIDIA-SMI"),
        ([PAIR], "shows 2 GPUs, but no type of card"),
        ([PAIR.replace("GPU1\tPHB", "GPU1\tSYS")], "joined by PHB in one row, and by SYS"),
        ([PAIR.partition("\nGPU1")[0]], "columns for 2 GPUs, but 1 rows"),
        ([REPORT[:-200]], r"box.txt:\d+: the XML is damaged, or cut short"),
        ([REPORT + REPORT], "several reports"),
        ([QUERY.replace("46068", "46.068")], ":2: '46.068 MiB' is not a whole number of MiB"),
        ([QUERY.replace(", 4, [N/A]", "")], ":3: 8 values, under a header of 10"),
        ([LISTING + LISTING.replace("L40S", "L4")], "two cards are GPU 0"),
        ([QUERY, LISTING.replace("L40S", "L4")], "GPU 0 is NVIDIA L4, but was NVIDIA L40S"),
        ([QUERY, topology(paths(3, "PIX"))], "has GPUs 0, 1, but .* has 0, 1, 2"),
    ],
)
def test_bad_output_is_refused_with_its_cause(texts, message, tmp_path):
    with pytest.raises(InputError, match=message):
        probe("--from", *saved(tmp_path, *texts))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("fleet.yaml", "put --from before it. To write it, put -o"),
        ("--from a --cpu 0", "neither --ray nor --cpu"),
        ("--card L4", "--card is for saved output"),
        ("--seconds 0", "--seconds needs a number above 0"),
        ("--name a/b", "without '/'"),
        ("--cpu 0:sse5", "Did you mean 'sse4'"),
        ("--cpu 9999", "has no core 9999"),
        ("-o absent/fleet.yaml", "its folder does not exist"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_measured(flags, message):
    with pytest.raises(InputError, match=message):
        probe(*flags.split())


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public nvidia-smi outputs are not here")
@pytest.mark.slow
def test_public_outputs_are_read_as_their_notes_say():
    """expected.json has what expected.md says, for all but the two files that are checked last."""
    expected = json.loads((PUBLIC / "expected.json").read_text())
    files = {file.name: file for file in PUBLIC.iterdir() if file.suffix not in (".md", ".json")}
    with pytest.raises(InputError, match="no cards and no topology, but a failure"):
        probe("--from", files.pop("error_topo_windows_unsupported.txt"))
    headless = {"name": "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "total": "97887 MiB"}
    expected["query_04_2x_rtxpro6000_noheader.csv"] = [headless | {"compute_cap": "12.0"}] * 2
    for name, file in files.items():
        is_topology = name.startswith("topo")
        document = probe("--from", file, *["--card", "A100-PCIe-40GB"] * is_topology)
        (host,), right = document["hosts"], expected[name]
        assert len(parse_fleet(document["fleet_file"]).cards) == len(host["cards"]), name
        assert any("MIG" in each for each in document["warnings"]) == ("_mig" in name), name
        if is_topology:
            assert host["paths"] == [row[: right["gpus"]] for row in right["matrix"]], name
            numa = [None if node in ("", "N/A") else node for node in right["numa_affinity"]]
            assert [card["numa_node"] for card in host["cards"]] == numa, name
            continue
        for card, fields in zip(host["cards"], right, strict=True):
            wanted = _as_found({"name": fields} if isinstance(fields, str) else fields)
            assert {key: card[key] for key in wanted} == wanted, name


def _as_found(fields):
    def number(text):
        return float(re.match(r"[\d.]+", text)[0]) * (MIB if "MiB" in text else 1) if text else None

    keys = {
        "total_bytes": ("total", "memory.total [MiB]"),
        "driver_bytes": ("reserved", "memory.reserved [MiB]"),
        "pcie_generation": ("pcie_gen_max", "pcie.link.gen.max"),
        "pcie_lanes": ("width_max", "pcie.link.width.max"),
        "compute_capability": ("compute_cap",),
    }
    found = {key: number(fields[n]) for key, names in keys.items() for n in names if n in fields}
    if "mig" in fields:
        found["mig_slices_bytes"] = list(map(number, fields["mig"])) or None
    return found | {"name": fields["name"]}
