"""Reading a fleet file. docs/fleet-file.md is the reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mixfleet.common.errors import suggestion
from mixfleet.common.files import check_format, read_text
from mixfleet.common.units import format_bandwidth, format_duration
from mixfleet.common.yaml import YamlNode, parse_yaml
from mixfleet.hardware_profiles.cards import fold_name, read_card_type
from mixfleet.hardware_profiles.fleet import CardType, Fleet, Link, ZoneLink
from mixfleet.hardware_profiles.fleet_file.defaults import is_default, read_defaults
from mixfleet.hardware_profiles.fleet_file.hosts import HostReader
from mixfleet.hardware_profiles.fleet_file.pins import read_pins
from mixfleet.hardware_profiles.links import DEFAULT_NETWORK, read_link, states_latency

FLEET_FORMAT = 1
MAX_FILE_BYTES = 16 * 2**20

OPTIONAL_KEYS = ("format", "name", "defaults", "network", "card_types", "links", "pin")


def load_fleet(path: str | Path) -> Fleet:
    """Read a fleet file. Any mistake in it raises InputError, with its line."""
    node = parse_yaml(read_text(path, MAX_FILE_BYTES), str(path))
    return _fleet(node, Path(path).stem, Path(path).parent)


def parse_fleet(text: str, name: str = "fleet.yaml") -> Fleet:
    """Read a fleet file's text. `name` stands for the file in messages."""
    return _fleet(parse_yaml(text, name), Path(name).stem, folder=None)


def fleet_from_document(document: Mapping[str, object]) -> Fleet:
    """Read a fleet from plain data, such as `fleet_to_document` makes."""
    return _fleet(YamlNode.from_data(document, "fleet"), "fleet", folder=None)


def _fleet(node: YamlNode, default_name: str, folder: Path | None) -> Fleet:
    if node.is_mapping:
        # As in Docker Compose, top-level "x-" keys are a place to keep anchors.
        kept = {key: value for key, value in node.entries().items() if not key.startswith("x-")}
        node = replace(node, value=kept)
        _check_kind(kept)
        _refuse_misplaced(kept)
    fields = node.fields("a fleet file", ["hosts"], OPTIONAL_KEYS)
    network = DEFAULT_NETWORK
    if "network" in fields:
        network = read_link(fields["network"], "network", network.latency_s)
    reader = HostReader(
        _card_types(fields["card_types"]) if "card_types" in fields else {}, network
    )
    for item in fields["hosts"].items():
        reader.read(item)
    if not reader.hosts:
        raise fields["hosts"].error("a fleet needs at least one host.")
    zones = list(dict.fromkeys(host.zone for host in reader.hosts.values()))
    zone_links = _zone_links(fields["links"], zones, network) if "links" in fields else ()
    return Fleet(
        name=fields["name"].text() if "name" in fields else default_name,
        hosts=tuple(reader.hosts.values()),
        zone_links=zone_links,
        pins=read_pins(fields["pin"], reader.hosts, folder) if "pin" in fields else (),
        defaults=read_defaults(fields["defaults"], folder) if "defaults" in fields else {},
        assumptions=(*reader.assumptions(), *_network_assumptions(fields, reader, network, zones)),
    )


def _check_kind(entries: Mapping[str, YamlNode]) -> None:
    if {"format", "replicas"} <= entries.keys():
        raise entries["format"].error("this is a saved plan, and a fleet file is needed.")
    for key, entry in entries.items():
        if key.casefold() == "format" and entry.value is not None:
            check_format(entry, "fleet file", FLEET_FORMAT)


def _refuse_misplaced(entries: Mapping[str, YamlNode]) -> None:
    """Mistakes of shape, for which "unknown key" would not name the cause."""
    for key, entry in entries.items():
        if is_default(key):
            raise entry.error(f"'{key}' belongs under 'defaults'.")
    hosts = entries.get("hosts")
    named = hosts.entries() if hosts and hosts.is_mapping else {}
    for name, entry in named.items():
        if entry.is_mapping and "cards" in entry.entries() and name.casefold() != "topology":
            raise entry.error(f"'hosts' is a list: begin this one with '- name: {name}'.")


def _card_types(node: YamlNode) -> dict[str, CardType]:
    first_named: dict[str, str] = {}
    for name, entry in node.entries().items():
        if (first := first_named.setdefault(fold_name(name), name)) != name:
            raise entry.error(
                f"'{name}' and '{first}' are one name: case, spaces and dashes do not count."
            )
    return {name: read_card_type(name, entry) for name, entry in node.entries().items()}


def _zone_links(node: YamlNode, zones: Sequence[str], network: Link) -> tuple[ZoneLink, ...]:
    links = []
    linked_at: dict[frozenset[str], str] = {}
    for item in node.items():
        fields = item.fields("a zone link", ["between", "bandwidth"], ["latency", "kind"])
        between = fields.pop("between")
        ends = [_zone(end, zones) for end in between.words()]
        if len(ends) != 2 or ends[0] == ends[1]:
            raise between.error("'between' needs two different zones, such as [default, lab].")
        if first := linked_at.get(frozenset(ends)):
            raise between.error(
                f"'{ends[0]}' and '{ends[1]}' are linked twice; the first is at {first}."
            )
        linked_at[frozenset(ends)] = item.origin
        link = read_link(replace(item, value=fields), "network", network.latency_s)
        links.append(ZoneLink((ends[0], ends[1]), link))
    return tuple(links)


def _zone(node: YamlNode, zones: Sequence[str]) -> str:
    if (zone := node.text()) not in zones:
        raise node.error(f"no host is in zone '{zone}'. {suggestion(zone, zones)}")
    return zone


def _network_assumptions(
    fields: Mapping[str, YamlNode], reader: HostReader, network: Link, zones: Sequence[str]
) -> Iterator[str]:
    if len(reader.hosts) == 1:
        return
    latency = format_duration(network.latency_s)
    if "network" not in fields and reader.uses_network_bandwidth:
        bandwidth = format_bandwidth(network.bandwidth_bytes_s, bits=True)
        yield f"No network is given: assumed {bandwidth} and {latency}."
    elif reader.uses_network_latency and not states_latency(fields.get("network")):
        yield f"No network latency is given: assumed {latency}."
    links = fields["links"].items() if "links" in fields else []
    if not all(map(states_latency, links)):
        yield f"A zone link has no latency: assumed {latency}."
    if len(links) < len(zones) * (len(zones) - 1) // 2:
        yield "Zones with no link between them are limited only by their hosts' NICs."
