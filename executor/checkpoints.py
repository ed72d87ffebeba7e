"""Which of a model's files each host needs, and how it gets them if they are on the Hub."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from mixfleet.common.errors import InputError
from mixfleet.executor.model.loader.weight_index import (
    SINGLE_FILE,
    layer_prefix,
    missing_matrix,
    text_name,
    weight_map,
)
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.headers import OTHER_TOWERS
from mixfleet.planner.plan.placement import MTP
from mixfleet.planner.plan.schema import Plan

SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]  # configs, tokenizer and index
LAYER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class HostFiles:
    """What one host loads."""

    model: Model
    layers: frozenset[int] | None  # an MTP head follows the last. None is the whole checkpoint.
    draft: Model | None


@dataclass(frozen=True)
class Checkpoints:
    """Folders on one host."""

    model: str
    draft: str | None


@dataclass(frozen=True)
class FetchReport:
    """The weight files of one model that a host needs, and has."""

    source: str
    folder: str
    files: list[str]
    weight_bytes: int
    files_in_checkpoint: int


def files_by_host(plan: Plan) -> dict[str, HostFiles]:
    """What each host that the plan uses has to load."""
    layers: defaultdict[str, set[int]] = defaultdict(set)
    drafting, cards, engine = set[str](), plan.fleet.cards, capabilities_of(plan.engine)
    for replica in plan.replicas:
        for stage in replica.stages:
            for rank in stage.cards:
                layers[cards[rank.id].host].update(range(*stage.layers))
        if replica.speculation and replica.speculation.draft == MTP:
            last = replica.stages[-1]
            layers[cards[last.cards[0].id].host].add(last.layers[1])
        if replica.uses_draft_model:
            drafters = replica.ranks if engine.shards_draft_model else replica.stages[-1].cards[:1]
            drafting.update(cards[rank.id].host for rank in drafters)
    return {
        host: HostFiles(
            plan.model,
            None if engine.loads_whole_checkpoint else frozenset(held),
            plan.draft_model if host in drafting else None,
        )
        for host, held in layers.items()
    }


def fetch_host_files(share: HostFiles) -> Checkpoints:
    model = fetch_checkpoint(share.model, share.layers)
    return Checkpoints(str(model), str(fetch_checkpoint(share.draft)) if share.draft else None)


def stock(share: HostFiles) -> list[FetchReport]:
    """Fetch it, and say what that came to."""
    stocks = []
    for model, layers in ((share.model, share.layers), (share.draft, None)):
        if model:
            folder = fetch_checkpoint(model, layers)
            files, every = needed_files(folder, model, layers), needed_files(folder, model, None)
            size = sum((folder / name).stat().st_size for name in files)
            stocks.append(FetchReport(model.source, str(folder), files, size, len(every)))
    return stocks


def fetch_tokenizer(model: Model) -> Path:
    """The local folder that holds the model's tokenizer and configs, and perhaps no weights."""
    return fetch_checkpoint(model, layers=())


def fetch_checkpoint(model: Model, layers: Collection[int] | None = None) -> Path:
    """The local folder that holds the tokenizer, the configs, and these layers' weights or all."""
    source = Path(model.source)
    if not source.is_absolute():
        return _download(model, layers)
    folder = source.parent if source.is_file() else source
    if not folder.is_dir():
        raise InputError(f"The plan's model is at {source}, and there is no such folder here.")
    needed = needed_files(folder, model, layers)
    if missing := [name for name in needed if not (folder / name).is_file()]:
        raise InputError(
            f"{folder} lacks {', '.join(missing)}. Serving needs the weights, as safetensors."
        )
    return folder


def needed_files(folder: Path, model: Model, layers: Collection[int] | None) -> list[str]:
    """The names of the files with these layers, and with the embedding and head beside them."""
    if not (files := weight_map(folder)):
        return [SINGLE_FILE] if layers is None or layers else []
    if layers and (module := missing_matrix(model.architecture, layers, files)):
        head = layer_prefix(model.architecture, len(model.architecture.layers)) + "."
        if module.startswith(head) and not any(text_name(each).startswith(head) for each in files):
            raise InputError(
                f"The weights of the MTP head were left out of {model.source}. "
                "Plan again without --speculate mtp."
            )
        raise InputError(
            f"{model.source} does not hold {module} in a layout that the native engine loads. "
            "Use the model's original checkpoint, or plan with --engine vllm."
        )
    return sorted(
        {file for tensor, file in files.items() if layers is None or _loads(model, layers, tensor)}
    )


def _loads(model: Model, layers: Collection[int], tensor: str) -> bool:
    tensor, count = text_name(tensor), len(model.architecture.layers)
    if layer := LAYER.match(tensor):
        return int(layer[1]) in layers
    first, last, drafts = 0 in layers, count - 1 in layers, count in layers
    if tensor.startswith("mtp."):
        return drafts
    if OTHER_TOWERS.search(tensor):
        return False
    if tensor.startswith("model.embed_tokens."):
        return first or drafts or (last and model.architecture.tied)
    if tensor.startswith(("model.norm.", "lm_head.")):
        return last
    return bool(layers)  # under a name that we do not know, it could be anywhere


def _download(model: Model, layers: Collection[int] | None) -> Path:
    try:
        folder = _snapshot(model.source, model.revision)
        for name in needed_files(folder, model, layers):
            # The folder is named for its commit, so a branch that moves meanwhile does no harm.
            hf_hub_download(model.source, name, revision=folder.name)
    except InputError:
        raise
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        # A refusal arrives as "not found locally", with the real cause chained.
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"Cannot download {model.source}: {cause}") from error
    return folder


@cache  # so a restarted replica asks the Hub nothing, and gets the commit that the others run
def _snapshot(repo: str, revision: str | None) -> Path:
    return Path(
        snapshot_download(
            repo, revision=revision, allow_patterns=SMALL_FILES, ignore_patterns="*/*"
        )
    )
