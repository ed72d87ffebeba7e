"""Fetches a model's config and safetensors headers from the Hugging Face Hub, or its cache."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from mixfleet.common.errors import InputError
from mixfleet.planner.models import gguf
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.catalogue import hint
from mixfleet.planner.models.headers import Headers

TIMEOUT_S = 5
# huggingface_hub lets its HTTP client's errors through, and that client varies with its release.
HttpError: type[Exception] = errors.HfHubHTTPError.__bases__[0]


@dataclass(frozen=True)
class Snapshot:
    repo: str
    folder: Path  # in the local cache, and named for its commit
    online: bool


def fetch_snapshot(repo: str, optional_files: Iterable[str]) -> Snapshot:
    """Download config.json, and those of the small `optional_files` that exist."""
    try:
        # One attempt, where a download would retry for half a minute and then hide the cause.
        info = hub.model_info(repo, timeout=TIMEOUT_S)
        files = {file.rfilename for file in info.siblings or []}
        gguf.refuse_files(repo, files)
        if "config.json" not in files:
            raise InputError(f"{repo} has no config.json, so it is not a transformers checkpoint.")
        for name in files.intersection(optional_files):
            hub.hf_hub_download(repo, name)
        # Last, so that an interrupted fetch leaves no config in the cache without the others.
        folder = Path(hub.hf_hub_download(repo, "config.json")).parent
    except errors.HFValidationError as error:
        raise InputError(f"'{repo}' is neither a path nor a valid Hub id.{hint(repo)}") from error
    except (OSError, HttpError) as error:
        cached = hub.try_to_load_from_cache(repo, "config.json")
        if not isinstance(cached, str):
            gguf.refuse_by_name(repo)
            raise InputError(_explain(repo, error)) from error
        return Snapshot(repo, Path(cached).parent, online=False)
    return Snapshot(repo, folder, online=True)


def fetch_headers(snapshot: Snapshot) -> Headers | None:
    """Fetch the headers by range requests. None if that fails: the config gives sizes too."""
    unreadable = (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError)
    with suppress(OSError, HttpError, *unreadable):
        metadata = hub.get_safetensors_metadata(snapshot.repo, revision=snapshot.folder.name)
        files = metadata.files_metadata.values()
        return {name: info for file in files for name, info in file.tensors.items()}
    return None


def with_revision(model: Model) -> Model:
    """Fix a Hub model to a commit: the Hub's newest, or else the one in the local cache.

    A model from the catalogue is planned without the Hub, and so has none. It is returned as it
    is if it has one, if it is a folder, or if neither place knows it.
    """
    if model.revision or Path(model.source).is_absolute():
        return model
    with suppress(OSError, HttpError):
        return replace(model, revision=hub.model_info(model.source, timeout=TIMEOUT_S).sha)
    cached = hub.try_to_load_from_cache(model.source, "config.json")
    return replace(model, revision=Path(cached).parent.name) if isinstance(cached, str) else model


def _explain(repo: str, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):  # how a download reports a 403
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms on the Hub and run `hf auth login`, "
            "or give the path of its config.json."
        )
    if status in (401, 404):
        problem = f"{repo} is neither a path nor a model on the Hub"
        advice = "If it is private, run `hf auth login`."
    elif status == 403:
        problem = f"the Hub refused access to {repo} (HTTP 403)"
        advice = "Check your token and proxy, or give the path of its config.json."
    else:
        cause = f"HTTP {status}" if status else type(error).__name__
        problem = f"cannot reach the Hub ({cause}), and {repo} is not in the local cache"
        advice = "To work offline, give the path of its config.json."
    return f"{problem}. {advice}{hint(repo)}"
