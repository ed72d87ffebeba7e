"""`mixfleet estimate`."""

from dataclasses import asdict
from typing import Annotated

import typer

from mixfleet.api.cli.output import JsonFlag, print_result


def command(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="A Hugging Face id, a folder with a config.json, or that file.",
        ),
    ],
    card: Annotated[str, typer.Option(metavar="TYPE", help="A name that `mixfleet cards` lists.")],
    tp: Annotated[int, typer.Option(metavar="N", help="Cards in each stage.")] = 1,
    pp: Annotated[int, typer.Option(metavar="N", help="Stages.")] = 1,
    hosts: Annotated[
        int, typer.Option(metavar="N", help="Hosts that share the cards equally.")
    ] = 1,
    link: Annotated[
        str | None,
        typer.Option(
            "--link",
            metavar="LINK",
            help="Inside a host: nvlink, nvlink-pairs, pcie3, pcie4, pcie5 or a bandwidth. "
            "By default NVLink on SXM boards, and else the card's PCIe.",
        ),
    ] = None,
    p2p: Annotated[
        bool | None,
        typer.Option(help="Whether the cards reach each other's memory; GeForce cards do not."),
    ] = None,
    power_limit: Annotated[
        int | None, typer.Option(metavar="WATTS", help="On each card, as `nvidia-smi -pl` sets.")
    ] = None,
    network: Annotated[
        str | None, typer.Option(metavar="RATE", help="Between hosts; by default 10 Gbit/s.")
    ] = None,
    engine: Annotated[
        str,
        typer.Option(
            metavar="NAME|FILE",
            help="native, vllm, vllm-eager, vllm-2024, sglang, trtllm, or a calibrated profile.",
        ),
    ] = "native",
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="fp32, bf16, fp16, fp8, int8, int4 or w8a8; by default as stored.",
        ),
    ] = None,
    kv: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="fp32, bf16, fp16, fp8, int8 or int4; by default the checkpoint's.",
        ),
    ] = None,
    input_tokens: Annotated[int, typer.Option(metavar="N", help="Of each prompt.")] = 1024,
    output_tokens: Annotated[int, typer.Option(metavar="N", help="Of each answer.")] = 256,
    concurrency: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Closed-loop clients. Without it, everything is queued at once."
        ),
    ] = None,
    static: Annotated[
        bool, typer.Option("--static", help="Start --concurrency requests together, just once.")
    ] = False,
    memory_utilization: Annotated[
        float | None,
        typer.Option(
            metavar="F", help="The share of each card that may be filled; by default the engine's."
        ),
    ] = None,
    max_context: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The longest request that must fit; by default prompt plus answer."
        ),
    ] = None,
    max_batch_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most tokens in one step; by default the engine's."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict the speed and memory of one uniform TP x PP replica, with no fleet file."""
    from mixfleet.api.reports.estimate import estimate_report
    from mixfleet.planner.estimate.estimate import estimate

    # Every other option is a keyword of `estimate`, under the same name.
    result = estimate(**{name: v for name, v in context.params.items() if name != "as_json"})
    print_result(as_json, {"figures": "predicted", **asdict(result)}, estimate_report(result))
