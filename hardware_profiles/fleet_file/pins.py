"""A fleet file's `pin`: replicas that the user places."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from mixfleet.common.yaml import YamlNode
from mixfleet.hardware_profiles.fleet import Host, Pin, PinnedStage, Role
from mixfleet.hardware_profiles.fleet_file.defaults import (
    KV_FORMATS,
    WEIGHT_FORMATS,
    read_name_or_path,
)

LIMIT_NAMES = ("max_sequences", "max_batch_tokens", "max_context", "kv_tokens", "microbatches")
MAX_MICROBATCHES = 1024
MAX_DRAFT_TOKENS = 128


def read_pins(node: YamlNode, hosts: Mapping[str, Host], folder: Path | None) -> tuple[Pin, ...]:
    pinned_at: dict[str, str] = {}
    return tuple(_pin(item, hosts, pinned_at, folder) for item in node.items())


def _pin(
    node: YamlNode, hosts: Mapping[str, Host], pinned_at: dict[str, str], folder: Path | None
) -> Pin:
    fields = node.fields("a pin", ["stages"], ["role", "limits", "weights", "kv", "speculation"])
    stages = tuple(_stage(item, hosts, pinned_at) for item in fields["stages"].items())
    if not stages:
        raise fields["stages"].error("a pin needs at least one stage.")
    limits = fields["limits"].fields("'limits'", optional=LIMIT_NAMES) if "limits" in fields else {}
    role, weights, kv, speculation = map(fields.get, ("role", "weights", "kv", "speculation"))
    return Pin(
        stages=stages,
        role=role.choice("role", get_args(Role)) if role else "both",
        limits={name: _limit(name, limit) for name, limit in limits.items()},
        weights=weights.choice("format", WEIGHT_FORMATS) if weights else None,
        kv=kv.choice("format", KV_FORMATS) if kv else None,
        speculation=_speculation(speculation, folder) if speculation else None,
        origin=node.origin,
    )


def _limit(name: str, node: YamlNode) -> int:
    """Read a batch limit. The cards' memory bounds all of them but the microbatches."""
    return node.integer(MAX_MICROBATCHES) if name == "microbatches" else node.integer()


def _stage(node: YamlNode, hosts: Mapping[str, Host], pinned_at: dict[str, str]) -> PinnedStage:
    fields = node.fields("a stage", ["cards"], ["layers"])
    cards: list[str] = []
    for item in fields["cards"].words():
        card = _card_id(item, hosts)
        if card in pinned_at:
            raise item.error(f"card '{card}' is pinned twice; the first is at {pinned_at[card]}.")
        pinned_at[card] = item.origin
        if cards and card.rpartition("/")[0] != cards[0].rpartition("/")[0]:
            raise item.error(
                f"a stage's cards must share a host, and '{cards[0]}' and '{card}' do not. "
                "Give each host a stage of its own."
            )
        cards.append(card)
    if not cards:
        raise fields["cards"].error("a stage needs at least one card.")
    return PinnedStage(tuple(cards), fields["layers"].integer() if "layers" in fields else None)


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


def _speculation(node: YamlNode, folder: Path | None) -> dict[str, str | float]:
    fields = (
        node.fields("'speculation'", ["draft"], ["tokens", "acceptance"])
        if node.is_mapping
        else {"draft": node}
    )
    speculation: dict[str, str | float] = {"draft": read_name_or_path(fields["draft"], folder)}
    if tokens := fields.get("tokens"):
        speculation["tokens"] = tokens.integer(MAX_DRAFT_TOKENS)
    if acceptance := fields.get("acceptance"):
        speculation["acceptance"] = acceptance.number(most=1, zero=True)
    return speculation
