"""A model's config and safetensors headers from the Hugging Face Hub, or from its local cache."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub  # loads its parts on first use
import huggingface_hub as hub
from huggingface_hub import errors

from mixfleet.common.errors import InputError
from mixfleet.planner.models.architecture import Architecture, Stored, TensorSpec
from mixfleet.planner.models.blocks import module_name
from mixfleet.planner.models.catalogue import hint
from mixfleet.planner.models.config import Config, read_json

# What a checkpoint really stores, from the headers of its safetensors files.

if TYPE_CHECKING:
    from huggingface_hub.utils._safetensors import TensorInfo

Headers = Mapping[str, "TensorInfo"]

FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
OTHER_TOWERS = re.compile(r"vision|visual|mtp")
IN_LAYER = re.compile(r"\blayers\.(\d+)\.(.+)")
# A projection's module, then its weights or else what it takes to dequantize them.
PROJECTION = re.compile(
    r"(?P<module>.+?)(?:(?P<weight>|\.weight|\.qweight|\.weight_packed|_blocks)"
    r"|\.weight_\w+|\.input_scale|\.scales|\.qzeros|\.g_idx|_scales)"
)


@dataclass
class _Module:
    bytes: int = 0
    float_parameters: int = 0
    quantized: bool = False


def read_local_headers(folder: Path) -> Headers | None:
    """None unless the whole checkpoint is there: planning needs no weights."""
    files = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").is_file():
        shards = Config(read_json(index), str(index)).section("weight_map")
        files = {shards.text(tensor) for tensor in shards.values}
    if not all((folder / name).is_file() for name in files):
        return None
    from huggingface_hub.errors import SafetensorsParsingError

    try:
        parsed = [huggingface_hub.parse_local_safetensors_file_metadata(folder / f) for f in files]
    except (SafetensorsParsingError, OSError):  # such as the pointers of a clone without LFS
        return None
    return {name: info for file in parsed for name, info in file.tensors.items()}


def read_stored(headers: Headers, architecture: Architecture, where: str) -> Stored | None:
    """Also refuses a checkpoint that its config does not describe."""
    floats: Counter[str] = Counter()
    by_layer: dict[int | None, dict[str, _Module]] = defaultdict(lambda: defaultdict(_Module))
    for name, info in sorted(headers.items()):
        if OTHER_TOWERS.search(name):
            continue
        in_layer = IN_LAYER.search(name)
        index, name = (int(in_layer[1]), in_layer[2]) if in_layer else (None, name)
        if parts := PROJECTION.fullmatch(re.sub(r"\.\d+\.", ".*.", name)):
            module = by_layer[index][parts["module"]]
            module.bytes += info.data_offsets[1] - info.data_offsets[0]
            if parts["weight"] is not None and info.dtype in FLOATS:
                module.float_parameters += info.parameter_count
                floats[FLOATS[info.dtype]] += info.parameter_count
            elif parts["weight"] is not None:
                module.quantized = True
    if not floats:
        return None
    dtype = floats.most_common(1)[0][0]
    layers = tuple(
        _projection_bytes(layer.tensors, by_layer[index], f"{where}: layer {index}")
        for index, layer in enumerate(architecture.layers)
    )
    head = _projection_bytes(architecture.head, by_layer[None], where)
    if architecture.quantization:
        return Stored(dtype, layers, head)
    if any(any(sizes.values()) for sizes in layers):
        raise InputError(f"{where}: the weights are quantized, but the config does not say how.")
    return Stored(dtype)


def _projection_bytes(
    tensors: Iterable[TensorSpec], modules: Mapping[str, _Module], where: str
) -> dict[str, int]:
    expected: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.shape and module_name(tensor) in modules:
            expected[module_name(tensor)] += tensor.parameters
    for name, parameters in expected.items():
        if not modules[name].quantized and modules[name].float_parameters != parameters:
            raise InputError(
                f"{where}: {name} has {modules[name].float_parameters:,} parameters in the "
                f"checkpoint, but {parameters:,} by the config."
            )
    return {name: modules[name].bytes if modules[name].quantized else 0 for name in expected}


TIMEOUT_S = 5
# huggingface_hub lets its HTTP client's errors through, and that client varies with its release.
HttpError: type[Exception] = errors.HfHubHTTPError.__bases__[0]


@dataclass(frozen=True)
class Snapshot:
    repo: str
    folder: Path  # in the local cache, and named for its commit
    online: bool


def fetch_snapshot(repo: str, optional_files: Iterable[str]) -> Snapshot:
    """Downloads config.json, and those of the small `optional_files` that exist."""
    try:
        # One attempt, where a download would retry for half a minute and then hide the cause.
        info = hub.model_info(repo, timeout=TIMEOUT_S)
        files = {file.rfilename for file in info.siblings or []}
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
            raise InputError(_explain(repo, error)) from error
        return Snapshot(repo, Path(cached).parent, online=False)
    return Snapshot(repo, folder, online=True)


def fetch_headers(snapshot: Snapshot) -> Headers | None:
    """By range requests. None where they cannot be had, since the config gives sizes too."""
    unreadable = (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError)
    with suppress(OSError, HttpError, *unreadable):
        metadata = hub.get_safetensors_metadata(snapshot.repo, revision=snapshot.folder.name)
        files = metadata.files_metadata.values()
        return {name: info for file in files for name, info in file.tensors.items()}
    return None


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
