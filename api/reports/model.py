"""What `mixfleet model` prints: a model's figures, as JSON and for a terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import cycle
from string import ascii_uppercase
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from mixfleet.api.reports.formatting import facts_table
from mixfleet.common.units import format_bytes
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models import sizes
from mixfleet.planner.models.architecture import Layer, Model, TensorSpec

Fields = Mapping[str, Any]

SCHEME_KEYS = ("format", "encoding", "rows", "group", "activations")
COLOURS = ("cyan", "magenta", "green", "yellow", "blue")


def model_report(summary: Fields) -> Group:
    title = Text.assemble((summary["source"], "bold"), f"  {summary['family']}")
    if summary["revision"]:
        title.append(f"  at {summary['revision'][:10]}", "dim")
    marks = [
        Text(letter, colour)
        for _, letter, colour in zip(summary["layer_kinds"], cycle(ascii_uppercase), cycle(COLOURS))
    ]
    facts = facts_table(_facts(summary))
    if len(marks) > 1:
        facts.add_row("Layer map", _layer_map(summary, marks))
    return Group(title, "", facts, "", _layer_table(summary, marks))


def _facts(summary: Fields) -> Iterator[tuple[str, str | Text]]:
    parameters = _count(summary["parameters"])
    if summary["active_parameters"] < summary["parameters"]:
        parameters += f", {_count(summary['active_parameters'])} active for a token"
    if summary["vision_parameters"]:
        parameters += f"; a vision tower adds {_count(summary['vision_parameters'])}"
    yield "Parameters", parameters
    yield "Weights", _weights(summary)
    if summary["quant_schemes"]:
        schemes = "; ".join(dict.fromkeys(map(_scheme, summary["quant_schemes"])))
        yield "Quantized", f"{summary['quant_method']}: {schemes}"
    yield "KV cache", "\n".join(_caches(summary))
    head = "tied" if summary["tied"] else "separate"
    yield "Shape", f"hidden {summary['hidden']:,}, vocabulary {summary['vocab']:,}, {head} head"
    yield "Context", f"{summary['max_context']:,} tokens"
    if modules := summary["mtp_modules"]:
        size = format_bytes(summary["mtp_weight_bytes"])
        yield "MTP head", f"{modules} module{'s' if modules > 1 else ''}, of {size} more"
    yield "Sizes from", summary["sizes_from"]
    if reason := summary["native"]["reason"]:
        yield "Serving", Text(f"can be planned, but {reason}", "yellow")
    else:
        yield "Serving", Text("the native engine runs it", "green")


def _weights(summary: Fields) -> str:
    total, by_format = format_bytes(summary["weight_bytes"]), summary["weight_bytes_by_format"]
    if size := summary["host_weight_bytes"]:
        total += f" ({format_bytes(size)} of it in the host's memory)"
    if len(by_format) == 1:
        return f"{total} in {summary['dtype']}"
    parts = (f"{format_bytes(size)} in {name}" for name, size in by_format.items())
    return f"{total}: {', '.join(parts)}"


def _scheme(scheme: Fields) -> str:
    if not scheme["group"]:
        scales = "by channel" if scheme["rows"] else "by tensor"
    elif scheme["rows"] == 1:
        scales = f"in groups of {scheme['group']}"
    else:
        scales = f"in blocks of {scheme['rows']}x{scheme['group']}"
    inputs = f", with {scheme['activations']} activations" if scheme["activations"] else ""
    return f"{scheme['encoding'] or scheme['format']} {scales}{inputs}"


def _caches(summary: Fields) -> Iterator[str]:
    if size := summary["kv_bytes_per_token"]:
        yield f"{format_bytes(size)} a token, at 16 bits"
    if size := summary["sliding_kv_bytes_per_token"]:
        window = summary["sliding_window"]
        yield f"{format_bytes(size)} a token in sliding layers, for the last {window:,} tokens"
    if size := summary["indexer_bytes_per_token"]:
        yield f"{format_bytes(size)} a token of indexer keys"
    if size := summary["state_bytes_per_sequence"]:
        yield f"{format_bytes(size)} a sequence of recurrent state"
    if summary["kv_format"]:
        yield f"the checkpoint declares {summary['kv_format']} KV"


def _layer_map(summary: Fields, marks: list[Text]) -> Text:
    kinds = zip(summary["layer_kinds"], marks, strict=True)
    by_index = {index: mark for kind, mark in kinds for index in kind["indices"]}
    return Text().join(by_index[index] for index in sorted(by_index))


def _layer_table(summary: Fields, marks: list[Text]) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column("Layers", justify="right", no_wrap=True)
    table.add_column("Attention")
    table.add_column("MLP")
    table.add_column("Each", justify="right", no_wrap=True)
    for kind, mark in zip(summary["layer_kinds"], marks, strict=True):
        count = Text(str(len(kind["indices"])))
        table.add_row(
            Text.assemble(count, " ", mark) if len(marks) > 1 else count,
            _attention(kind["attention"]),
            _mlp(kind["mlp"]),
            format_bytes(kind["weight_bytes"]),
        )
    return table


def _attention(shape: Fields) -> str:
    if shape["kind"] == "none":
        return "none"
    heads = f"{shape['heads']} heads"
    if shape["kind"] == "linear":
        return f"{'Mamba-2' if shape['rule'] == 'mamba2' else 'linear'}, {heads}"
    if shape["kind"] == "latent":
        parts = [f"latent {shape['kv_rank'] + shape['rope_dim']}", heads]
    else:
        parts = [f"{heads} of {shape['head_dim']}"]
    if shape["kind"] == "grouped":
        parts.append("shared KV" if shape["shares_kv"] else f"{shape['kv_heads']} KV")
    if window := shape.get("window"):
        parts.append(f"{'chunks of' if shape.get('chunked') else 'window'} {window:,}")
    if ratio := shape.get("ratio"):
        parts.append(f"compressed {ratio}:1")
    if indexer := shape["indexer"]:
        parts.append(f"top {indexer['top_k']:,}{' reused' if indexer['shared'] else ''}")
    return ", ".join(parts)


def _mlp(shape: Fields) -> str:
    if shape["kind"] == "dense":
        return f"dense {shape['width']:,}" if shape["width"] else "none"
    shared = " + shared" if shape["shared_width"] else ""
    return f"{shape['active']} of {shape['count']} experts{shared}"


def _count(parameters: int) -> str:
    for unit, scale in ("T", 10**12), ("B", 10**9), ("M", 10**6):
        if parameters >= scale:
            return f"{parameters / scale:.1f} {unit}"
    return f"{parameters:,}"


def summarize(model: Model) -> dict[str, Any]:
    architecture = model.architecture
    by_format: Counter[str] = Counter()
    for tensor in sizes.stored_tensors(architecture):
        stored_as = tensor.quantized or architecture.dtype
        by_format[stored_as] += sizes.tensor_bytes(tensor, architecture.dtype)
    indices: dict[Layer, list[int]] = {}
    for index, layer in enumerate(architecture.layers):
        indices.setdefault(layer, []).append(index)
    windows = [window for layer in indices if (window := layer.cache_spec().window)]
    indexer_bytes = sizes.indexer_bytes_per_token(architecture)  # listed apart from the KV
    refusal = native_refusal(architecture)
    return {
        "source": model.source,
        "revision": model.revision,
        "family": architecture.family,
        "parameters": sizes.parameters(architecture),
        "active_parameters": sizes.active_parameters(architecture),
        "vision_parameters": architecture.vision_parameters,
        "layers": len(architecture.layers),
        "weight_bytes": sizes.weight_bytes(architecture),
        "weight_bytes_by_format": dict(by_format.most_common()),
        "host_weight_bytes": _bytes(architecture.host_tensors, architecture.dtype),
        "mtp_modules": architecture.mtp_modules,
        "mtp_weight_bytes": sum(
            _bytes(layer.tensors, architecture.dtype) for layer in architecture.mtp_layers
        ),
        "kv_bytes_per_token": sizes.kv_bytes_per_token(architecture) - indexer_bytes,
        "sliding_kv_bytes_per_token": sizes.kv_bytes_per_token(architecture, sliding=True),
        "sliding_window": max(windows, default=None),
        "indexer_bytes_per_token": indexer_bytes,
        "state_bytes_per_sequence": sizes.state_bytes_per_sequence(architecture),
        "dtype": architecture.dtype,
        "quantization": architecture.quantization,
        "quant_method": architecture.packing,
        "quant_schemes": [
            {key: getattr(scheme, key) for key in SCHEME_KEYS}
            for scheme in sorted(architecture.schemes, key=repr)
        ],
        "kv_format": architecture.kv_format,
        "hidden": architecture.hidden,
        "vocab": architecture.vocab,
        "tied": architecture.tied,
        "max_context": architecture.max_context,
        "sizes_from": model.origin + (" and safetensors headers" if model.stored else ""),
        "native": {"runs": refusal is None, "reason": refusal},
        "layer_kinds": [
            {"indices": where, **_layer(layer, architecture.dtype)}
            for layer, where in indices.items()
        ],
    }


def _bytes(tensors: Iterable[TensorSpec], dtype: str) -> int:
    return sum(sizes.tensor_bytes(tensor, dtype) for tensor in tensors)


def _layer(layer: Layer, dtype: str) -> dict[str, Any]:
    cache, held_as = layer.cache_spec(), sizes.KV_FORMAT
    kv_bytes = cache.bytes_per_token(held_as) - cache.indexer_bytes_per_token(held_as)
    return {
        "attention": {"kind": layer.attention.kind, **asdict(layer.attention)},
        "mlp": {"kind": layer.mlp.kind, **asdict(layer.mlp)},
        "parameters": sum(tensor.parameters for tensor in layer.tensors),
        "weight_bytes": _bytes(layer.tensors, dtype),
        "kv_bytes_per_token": round(kv_bytes),
    }
