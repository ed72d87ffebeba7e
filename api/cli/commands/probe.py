"""`mixfleet probe`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixfleet.api.cli.extras import require_serve_extra
from mixfleet.api.cli.options import Force
from mixfleet.api.cli.output import JsonFlag, note, print_json
from mixfleet.common.errors import InputError

if TYPE_CHECKING:
    from mixfleet.executor.tools.probe.findings import Found, HostFindings
    from mixfleet.hardware_profiles.fleet_file.edit import FleetText

NEEDED_TO_MEASURE = ("msgspec", "psutil", "pynvml", "safetensors", "torch")


def command(
    more_files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE...]", hidden=True)
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FLEET", help="Write this file, or add to it."),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--from", metavar="FILE...", help="Read one host's saved nvidia-smi output."),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Probe every node of this Ray cluster.")
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="By default the machine's, or the first file's."
        ),
    ] = None,
    card: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Of the cards that saved output does not name in full."),
    ] = None,
    cpu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CORES[:SET]",
            help="Make a CPU card of these cores, as in 0-3, or 4-7:avx2 to hold it to an "
            "instruction set. Repeat it for more cards.",
        ),
    ] = None,
    measure: Annotated[
        bool, typer.Option(help="Time the cards and links, or only find them.")
    ] = True,
    seconds: Annotated[
        float, typer.Option(metavar="N", help="How long to time each card's steps for.")
    ] = 10,
    replacing: Annotated[
        bool, typer.Option("--replace", help="Renew the entry of a host of the same name.")
    ] = False,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a fleet file from real hardware, or from saved nvidia-smi output."""
    from mixfleet.common.yaml import YamlNode
    from mixfleet.executor.tools.probe.write import add_hosts, fleet_output, open_fleet
    from mixfleet.hardware_profiles.fleet_file.hosts import read_host_name

    if more_files and not files:
        raise InputError(f"To read {more_files[0]}, put --from before it. To write it, put -o.")
    if files and (ray or cpu):
        raise InputError("--from reads saved output, so it goes with neither --ray nor --cpu.")
    if card and not files:
        raise InputError("--card is for saved output, which --from reads.")
    if ray and name:
        raise InputError("--name is for one host. Under --ray, each node has its own.")
    if not 0 < seconds <= 3600:
        raise InputError(f"--seconds needs a number above 0, up to 3,600, not {seconds:g}.")
    if name is not None:
        name = read_host_name(YamlNode(name, "--name"))
    files = [*(files or ()), *(more_files or ())]
    saved = fleet_output(output, force=force) if output else None
    fleet = open_fleet(saved, {f"file {n} of --from": file for n, file in enumerate(files, 1)})
    if files:
        hosts = [_saved(files, name, card)]
    else:
        cpus = [_cpu_card(each) for each in cpu or ()]
        hosts = _live(fleet, ray, name, cpus, seconds if measure else 0, replacing)
        fleet = open_fleet(saved)  # it may have been edited meanwhile
    warnings = add_hosts(fleet, hosts, replacing=replacing)
    if saved:
        saved.write(fleet.text)
        cards = sum(len(host.cards) for host in hosts)
        names = ", ".join(host.name for host in hosts)
        note(f"Wrote {names} to {output}, with {cards:,} {'cards' if cards > 1 else 'card'}.")
    if as_json:
        found = [_host_document(host) for host in hosts]
        print_json({"fleet_file": fleet.text, "hosts": found, "warnings": warnings})
    elif not output:
        sys.stdout.write(fleet.text)
    for warning in warnings:
        note(f"warning: {warning}")


def _saved(files: Sequence[Path], name: str | None, card: str | None) -> "HostFindings":
    """Read one host from saved nvidia-smi output."""
    from mixfleet.executor.tools.probe.names import with_whole_names
    from mixfleet.executor.tools.probe.nvidia_smi import read_files

    host = read_files(files, name or files[0].stem.replace(",", "-").strip() or "host")
    return with_whole_names(host, card, str(files[0]))


def _live(
    fleet: "FleetText",
    ray: str | None,
    name: str | None,
    cpus: Sequence["Found"],
    seconds: float,
    replacing: bool,
) -> list["HostFindings"]:
    """Probe this machine, or every node of a Ray cluster."""
    require_serve_extra("Unlike --from, probing hardware", NEEDED_TO_MEASURE)
    from mixfleet.executor.launch.ray import require_ray
    from mixfleet.executor.tools.probe.discovery import host_name
    from mixfleet.executor.tools.probe.fit import pooled
    from mixfleet.executor.tools.probe.measure import probe_machine
    from mixfleet.executor.tools.probe.write import require_room

    def vet(host: str) -> None:
        require_room(fleet, host, replacing=replacing)

    if ray:
        require_ray()
        from mixfleet.executor.tools.probe.cluster import probe_cluster

        return pooled(probe_cluster(ray, cpus, seconds, vet, note))
    vet(name := name or host_name())
    if seconds:
        note("Measuring this machine. That takes about a minute, and needs it to be idle.")
    return pooled([probe_machine(name, cpus, seconds)])


def _cpu_card(typed: str) -> "Found":
    """Read a value of --cpu."""
    from mixfleet.common.yaml import YamlNode
    from mixfleet.executor.tools.probe.findings import Found
    from mixfleet.hardware_profiles.fleet_file.schema import read_indices
    from mixfleet.hardware_profiles.instruction_sets import INSTRUCTION_SETS

    cores, _, held = typed.partition(":")
    if not (indices := read_indices(YamlNode(cores, "--cpu"))):
        raise InputError(f"--cpu needs core numbers, such as 0-3 or 4-7:avx2, not '{typed}'.")
    instructions = (
        YamlNode(held, "--cpu").choice("instruction set", INSTRUCTION_SETS) if held else None
    )
    return Found(name="cpu", device="cpu", cores=indices, instructions=instructions)


def _host_document(host: "HostFindings") -> dict[str, object]:
    times = {i: asdict(each) | {"flops": dict(each.flops)} for i, each in host.card_times.items()}
    return {
        "name": host.name,
        "cards": [asdict(each) | {"times": times.get(i)} for i, each in enumerate(host.cards)],
        "paths": host.paths,
        "p2p": [{"cards": pair, "p2p": works} for pair, works in host.p2p.items()],
        "links": [{"cards": pair, **asdict(each)} for pair, each in host.link_times.items()],
        "nic": host.nic_times and asdict(host.nic_times),
    }
