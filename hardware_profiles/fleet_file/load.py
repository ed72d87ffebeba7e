"""Loads a fleet file: validates it, checks its parts against each other, and fills in defaults."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path

from mixfleet.common.errors import suggestion
from mixfleet.common.files import read_text
from mixfleet.common.units import format_bandwidth, format_duration
from mixfleet.common.validation import check_format, validate
from mixfleet.common.yaml import YamlNode, fold_key, parse_yaml
from mixfleet.hardware_profiles.fleet import Fleet, Host, Link, Pin, PinnedStage, ZoneLink
from mixfleet.hardware_profiles.fleet_file.defaults import Defaults, resolve_draft
from mixfleet.hardware_profiles.fleet_file.hosts import HostReader
from mixfleet.hardware_profiles.fleet_file.schema import (
    FLEET_FORMAT,
    MAX_MODELS,
    FleetFile,
    PinEntry,
    StageEntry,
    ZoneLinkEntry,
)
from mixfleet.hardware_profiles.links import DEFAULT_NETWORK

MAX_FILE_BYTES = 16 * 2**20


def load_fleet(path: str | Path | Mapping[str, object]) -> Fleet:
    """Read a fleet file, or a mapping with its keys. Any mistake in it raises InputError."""
    if isinstance(path, Mapping):
        return fleet_from_document(path)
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
    file = validate(FleetFile, node)
    network = DEFAULT_NETWORK
    if file.network:
        network = file.network.to_link("network", network.latency_s)
    own_types = {name: entry.to_type(name) for name, entry in (file.card_types or {}).items()}
    reader = HostReader(own_types, network)
    for entry in file.hosts:
        reader.read(entry)
    if not reader.hosts:
        raise file.at("hosts").error("a fleet needs at least one host.")
    zones = list(dict.fromkeys(host.zone for host in file.hosts))
    assumptions = reader.assumptions()
    if len(reader.hosts) > 1:
        assumptions += _network_assumptions(file, network, zones)
    models = _models(file, folder)
    return Fleet(
        name=file.name or default_name,
        hosts=tuple(reader.hosts.values()),
        zone_links=tuple(_zone_links(file.links, zones, network)),
        pins=tuple(_pins(file.pin, reader.hosts, models, folder)),
        current=tuple(
            replace(pin, is_running=True)
            for pin in _pins(file.current, reader.hosts, models, folder)
        ),
        models=models,
        defaults=file.defaults.flags(folder) if file.defaults else {},
        assumptions=tuple(assumptions),
    )


def _check_kind(entries: Mapping[str, YamlNode]) -> None:
    if "format" in entries and ("replicas" in entries or "headroom" in entries):
        raise entries["format"].error("this is a saved plan, and a fleet file is needed.")
    for key, entry in entries.items():
        if key.casefold() == "format" and entry.value is not None:
            check_format(entry, "fleet file", FLEET_FORMAT)


def _refuse_misplaced(entries: Mapping[str, YamlNode]) -> None:
    """Catch mistakes of shape, for which "unknown key" would not name the cause."""
    for key, entry in entries.items():
        if fold_key(key) == "models" and entry.is_mapping:
            for name, own in entry.entries().items():
                if own.is_mapping:
                    raise own.error(f"'models' is a list: begin this one with '- name: {name}'.")
        if fold_key(key) in (flag.name for flag in fields(Defaults)):
            raise entry.error(f"'{key}' belongs under 'defaults'.")
    hosts = entries.get("hosts")
    named = hosts.entries() if hosts and hosts.is_mapping else {}
    for name, entry in named.items():
        if entry.is_mapping and "cards" in entry.entries() and name.casefold() != "topology":
            raise entry.error(f"'hosts' is a list: begin this one with '- name: {name}'.")


def _models(file: FleetFile, folder: Path | None) -> dict[str, dict[str, object]]:
    """The flags of each entry of `models`, by its name."""
    if len(file.models) > MAX_MODELS:
        raise file.at("models").error(f"a fleet may have up to {MAX_MODELS} models.")
    models: dict[str, dict[str, object]] = {}
    for entry in file.models:
        if not (source := entry.model or (file.defaults and file.defaults.model)):
            raise entry.at().error("this entry of 'models' needs a 'model'.")
        if (name := entry.name or source) in models:
            raise entry.at("name").error(f"two models are called '{name}'. Give each a 'name'.")
        if not name.isprintable():
            raise entry.at("name").error("a model's name must be printable, and on one line.")
        models[name] = {key: value for key, value in entry.flags(folder).items() if key != "name"}
    return models


def _zone_links(
    entries: Sequence[ZoneLinkEntry], zones: Sequence[str], network: Link
) -> Iterator[ZoneLink]:
    linked_at: dict[frozenset[str], str] = {}
    for entry in entries:
        ends, between = entry.between, entry.at("between")
        for zone, node in zip(ends, between.words(), strict=True):
            if zone not in zones:
                raise node.error(f"no host is in zone '{zone}'. {suggestion(zone, zones)}")
        if len(ends) != 2 or ends[0] == ends[1]:
            raise between.error("'between' needs two different zones, such as [default, lab].")
        if first := linked_at.get(frozenset(ends)):
            raise between.error(
                f"'{ends[0]}' and '{ends[1]}' are linked twice; the first is at {first}."
            )
        linked_at[frozenset(ends)] = entry.at().origin
        yield ZoneLink((ends[0], ends[1]), entry.to_link("network", network.latency_s))


def _network_assumptions(file: FleetFile, network: Link, zones: Sequence[str]) -> Iterator[str]:
    latency, nics = format_duration(network.latency_s), [host.nic for host in file.hosts]
    states_latency = file.network and file.network.latency is not None
    if not file.network and not all(nics):
        bandwidth = format_bandwidth(network.bandwidth_bytes_s, bits=True)
        yield f"No network is given: assumed {bandwidth} and {latency}."
    elif not states_latency and any(not nic or nic.latency is None for nic in nics):
        yield f"No network latency is given: assumed {latency}."
    if any(link.latency is None for link in file.links):
        yield f"A zone link has no latency: assumed {latency}."
    if len(file.links) < len(zones) * (len(zones) - 1) // 2:
        yield "Zones with no link between them are limited only by their hosts' NICs."


def _pins(
    entries: Sequence[PinEntry],
    hosts: Mapping[str, Host],
    models: Collection[str],
    folder: Path | None,
) -> Iterator[Pin]:
    pinned_at: dict[str, str] = {}
    for entry in entries:
        if entry.model and not models:
            raise entry.at("model").error("'model' names an entry of 'models', and there is none.")
        if entry.model and entry.model not in models:
            raise entry.at("model").error(
                f"'models' has no '{entry.model}'. {suggestion(entry.model, models)}"
            )
        if not entry.model and len(models) > 1:
            raise entry.at().error(f"say which 'model' this replica serves: {', '.join(models)}.")
        model = entry.model or next(iter(models), None)
        yield replace(_pin(entry, hosts, pinned_at, folder), model=model)


def _pin(
    entry: PinEntry, hosts: Mapping[str, Host], pinned_at: dict[str, str], folder: Path | None
) -> Pin:
    """Make a pin. `pinned_at` gathers the line at which each card was pinned."""
    if not entry.stages:
        raise entry.at("stages").error("a pin needs at least one stage.")
    speculation = None
    if drafting := entry.speculation:
        speculation = drafting.given() | {"draft": resolve_draft(drafting.draft, folder)}
    return Pin(
        stages=tuple(_stage(stage, hosts, pinned_at) for stage in entry.stages),
        role=entry.role or "both",
        limits=entry.limits.given() if entry.limits else {},
        weights=entry.weights,
        kv=entry.kv,
        speculation=speculation,
        origin=entry.at().origin,
    )


def _stage(entry: StageEntry, hosts: Mapping[str, Host], pinned_at: dict[str, str]) -> PinnedStage:
    if not entry.cards:
        raise entry.at("cards").error("a stage needs at least one card.")
    first = entry.cards[0]
    for node in entry.at("cards").words():
        card = _card_id(node, hosts)
        if card in pinned_at:
            raise node.error(f"card '{card}' is pinned twice; the first is at {pinned_at[card]}.")
        pinned_at[card] = node.origin
        if card.rpartition("/")[0] != first.rpartition("/")[0]:
            raise node.error(
                f"a stage's cards must share a host, and '{first}' and '{card}' do not. "
                "Give each host a stage of its own."
            )
    return PinnedStage(entry.cards, entry.layers)


def _card_id(node: YamlNode, hosts: Mapping[str, Host]) -> str:
    card_id = node.text()
    name = card_id.partition("/")[0]
    if name not in hosts and card_id.isdigit():
        raise node.mismatch(f"each card with its host, such as '{next(iter(hosts))}/0'")
    if name not in hosts:
        # Always the nearest, since there may be thousands to choose from.
        (nearest,) = get_close_matches(name, hosts, n=1, cutoff=0)
        raise node.error(f"unknown host '{name}' in card '{card_id}'. Did you mean '{nearest}'?")
    ids = [card.id for card in hosts[name].cards]
    if card_id not in ids:
        has = f"only '{ids[0]}'" if len(ids) == 1 else f"'{ids[0]}' to '{ids[-1]}'"
        raise node.error(f"unknown card '{card_id}'. That host has {has}.")
    return card_id
