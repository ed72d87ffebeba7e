"""`mixfleet probe --from` on the plain table of `nvidia-smi`, and on its matrix of p2p."""

from pathlib import Path
from random import Random

import pytest
from nvidia_smi import LISTING, QUERY, paths, probe, saved, topology

from mixfleet import InputError
from mixfleet.executor.tools.probe.nvidia_smi import read_table
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet

MIB = 2**20
TABLE = (Path(__file__).parents[2] / "support/nvidia-smi-table.txt").read_text()
PROCESSES = """
+-----------------------------------------------------------------------------------------+
| Processes:                                                                              |
|  GPU   GI   CI              PID   Type   Process name                        GPU Memory |
|=========================================================================================|
|    0   N/A  N/A            4242      C   VLLM::Worker_PP0                      22000MiB |
+-----------------------------------------------------------------------------------------+
"""


def old_table(*cards):
    """The narrow layout of drivers before 530. A card is (name, fan, cap, memory)."""
    rule = "+-------------------------------+----------------------+----------------------+\n"
    rows = (
        f"|   {index}  {name:18}  Off  | 0000:0{index}:00.0     Off |                    0 |\n"
        f"| {fan:>3}   31C    P8     9W / {cap:>4} | {memory:>20} |      0%      Default |\n"
        for index, (name, fan, cap, memory) in enumerate(cards)
    )
    return rule + rule.join(rows) + rule


def p2p_matrix(count, otherwise, **groups):
    names = [f"GPU{index}" for index in range(count)]
    rows = zip(names, paths(count, otherwise, **groups), strict=True)
    lines = [" \t" + "\t".join(names), *("\t".join([f" {name}", *row]) for name, row in rows)]
    return "\n".join([*lines, "\nLegend:\n\n  X    = Self\n  OK   = Status Ok\n"])


def host_from(folder, *texts, flags=()):
    return parse_fleet(probe("--from", *saved(folder, *texts), *flags)["fleet_file"]).hosts[0]


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        f"me@box:~$ nvidia-smi\nMon Jan  5 10:00:00 2026\n{TABLE}{PROCESSES}me@box:~$ ",
        f"My rig:\n```console\n{TABLE}```\n",
        "".join(f"> {line}\n" for line in TABLE.splitlines()),
        " ".join(TABLE.split()),
        TABLE.replace("  On  |", "WDDM  |").replace("\n", "\r\n").encode("utf-16"),
        TABLE + TABLE,
    ],
    ids=["plain", "prompt", "fence", "quoted", "one line", "windows", "watched"],
)
def test_the_table_gives_its_cards_however_it_was_pasted(text, tmp_path):
    document = probe("--from", *saved(tmp_path, text))
    cards = document["hosts"][0]["cards"]
    assert [card["total_bytes"] / MIB for card in cards] == [32607, 24564]
    fleet = parse_fleet(document["fleet_file"])
    assert [card.type.name for card in fleet.cards.values()] == ["RTX-5090", "RTX-3090-Ti"]


@pytest.mark.parametrize(
    ("shown", "fan", "cap", "mib", "name"),
    [
        ("Tesla V100-SXM2...", "N/A", "300W", 32510, "V100-SXM-32GB"),
        ("NVIDIA A100-SXM...", "N/A", "400W", 81920, "A100-SXM-80GB"),
        ("NVIDIA A100 80G...", "N/A", "300W", 81920, "A100-PCIe-80GB"),
        ("NVIDIA H100 80G...", "N/A", "700W", 81559, "H100-SXM"),
        ("GeForce RTX 208...", "27%", "250W", 11019, "RTX-2080-Ti"),
        ("NVIDIA GeForce RTX 4070 ...", "0%", "285W", 16376, "RTX-4070-Ti-Super"),
        ("NVIDIA GeForce RTX 4070 ...", "0%", "220W", 12282, "RTX-4070-Super"),
        ("NVIDIA RTX 6000 Ada Gene...", "30%", "300W", 49140, "RTX-6000-Ada"),
        ("NVIDIA RTX PRO 6000 Blac...", "N/A", "600W", 97887, "RTX-PRO-6000-Server"),
        ("NVIDIA RTX PRO 6000 Blac...", "30%", "450W", 97887, "RTX-PRO-6000-Workstation"),
        ("NVIDIA RTX PRO 6000 Blac...", "30%", "300W", 97887, "RTX-PRO-6000-Max-Q"),
    ],
)
def test_a_name_cut_short_is_completed_by_the_rest_of_its_row(shown, fan, cap, mib, name, tmp_path):
    table = old_table((shown, fan, cap, f"0MiB / {mib}MiB"))
    document = probe("--from", *saved(tmp_path, table))
    (card,) = parse_fleet(document["fleet_file"]).cards.values()
    assert card.type.name == name
    assert 0.9 < card.type.memory_bytes / (mib * MIB) < 1
    assert f"is taken to be the {name}" in document["warnings"][0]


@pytest.mark.parametrize(
    ("shown", "cap", "mib"),
    [
        ("NVIDIA GeForce ...", "250W", 11264),  # an RTX 2080 Ti, or a GTX 1080 Ti
        ("NVIDIA GeForce RTX 4060 ...", "140W", 8188),  # a laptop's
        ("NVIDIA GeForce RTX 4090 ...", "175W", 16376),  # likewise
    ],
)
def test_a_name_that_cannot_be_completed_is_not_guessed(shown, cap, mib, tmp_path):
    with pytest.raises(InputError, match=r"GPU 0 has its name cut short.*nvidia-smi -L"):
        host_from(tmp_path, old_table((shown, "0%", cap, f"0MiB / {mib}MiB")))


def test_a_listing_or_a_flag_completes_a_name(tmp_path):
    geforce = ("NVIDIA GeForce ...", "0%", "220W", "0MiB / 24576MiB")
    table = old_table(("NVIDIA L40S", "N/A", "350W", "0MiB / 46068MiB"), geforce)
    for host in (
        host_from(tmp_path, table, LISTING),
        host_from(tmp_path, LISTING, table),
        host_from(tmp_path, table, flags=["--card", "3090"]),
    ):
        cards = [(card.type.name, card.type.power_limit_w) for card in host.cards]
        assert cards == [("L40S", None), ("RTX-3090", 220)]
    unlike = old_table(geforce, ("NVIDIA GeForce ...", "0%", "170W", "0MiB / 12288MiB"))
    with pytest.raises(InputError, match="--card cannot name unlike cards"):
        host_from(tmp_path, unlike, flags=["--card", "3090"])


@pytest.mark.parametrize(
    ("row", "gib", "gb_s"),
    [
        (("NVIDIA GeForce RTX 3060", "0%", "170W", "0MiB / 8192MiB"), 7.53, 240),
        (("NVIDIA RTX A2000 12GB", "30%", "70W", "0MiB / 12282MiB"), 11.47, 288),
        (("NVIDIA GB10", "N/A", "N/A", "Not Supported"), 119.7, 273.1),
    ],
)
def test_the_memory_in_the_table_chooses_the_board(row, gib, gb_s, tmp_path):
    (card,) = host_from(tmp_path, old_table(row)).cards
    assert card.type.memory_bytes / 2**30 == pytest.approx(gib, abs=0.01)
    assert card.type.bandwidth_bytes_s == pytest.approx(gb_s * 1e9)


def test_mig_slices_are_read_from_their_own_table(tmp_path):
    table = old_table(("NVIDIA A30", "N/A", "165W", "N/A")).replace(
        "Default |", "Default |\n| | Enabled |"
    )
    slices = "|  0    1   0   0  |      6MiB / 11968MiB | 28      0 |  2   0    2    0    0 |\n"
    (card,) = host_from(tmp_path, table + slices).cards
    assert (card.type.mig, card.type.memory_bytes) == (True, 11968 * MIB)


def test_a_table_that_ends_in_the_middle_of_a_card_is_refused(tmp_path):
    with pytest.raises(InputError, match="lacks the row with GPU 1's memory"):
        host_from(tmp_path, "\n".join(TABLE.splitlines()[:12]))


def test_a_query_gives_a_lowered_power_limit(tmp_path):
    text = "name, power.limit [W]\nNVIDIA GeForce RTX 3090, 260.00 W\nNVIDIA L4, 72.00 W\n"
    assert [card.type.power_limit_w for card in host_from(tmp_path, text).cards] == [260, None]


def test_the_drivers_matrix_says_which_cards_have_p2p(tmp_path):
    session = topology(paths(4, "SYS", NODE=["012"])) + p2p_matrix(4, "CNS", OK=["013"])
    host = host_from(tmp_path, session, flags=["--card", "4090"])
    pairs = {(0, 1): True, (1, 2): False, (0, 3): False}  # the last is across sockets
    assert {pair: host.link_among(pair).p2p for pair in pairs} == pairs


def test_a_matrix_of_atomics_says_nothing_of_p2p(tmp_path):
    session = f"$ nvidia-smi topo -p2p a\n{p2p_matrix(2, 'NS')}"
    assert host_from(tmp_path, session, flags=["--card", "L4"]).link.p2p is None
    session += f"$ nvidia-smi topo -p2p r\n{p2p_matrix(2, 'OK')}"
    assert host_from(tmp_path, session, flags=["--card", "L4"]).link.p2p is True


def test_a_matrix_of_p2p_must_be_whole(tmp_path):
    with pytest.raises(InputError, match="p2p matrix is cut short"):
        host_from(tmp_path, QUERY, "\n".join(p2p_matrix(2, "OK").splitlines()[:2]))


def test_a_damaged_table_is_refused_and_never_misread():
    rng, totals = Random(0), {0: 32607 * MIB, 1: 24564 * MIB}
    outcomes = set()
    for _ in range(200):
        lines = TABLE.splitlines()
        del lines[rng.randrange(len(lines))]
        place = rng.randrange(len(lines))
        lines[place] = lines[place][: rng.randrange(95)]
        try:
            cards = read_table("\n".join(lines), "table")
        except InputError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        # Nothing shows that the last card has gone, if both of its rows have.
        found = {i: card.total_bytes for i, card in cards.cards.items()} if cards else {}
        assert found in (totals, {0: totals[0]}, {})  # with none, the command refuses the file
    assert outcomes == {"read", "refused"}
