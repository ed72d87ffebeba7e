"""`mixfleet bench`"""

from pathlib import Path
from typing import Annotated

import typer

from mixfleet.api.cli import options
from mixfleet.api.cli.output import JsonFlag, Result, print_results
from mixfleet.api.http.keys import keys_in
from mixfleet.common.errors import InputError, MixfleetError


def command(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="An OpenAI-compatible endpoint, ours or another.")
    ],
    trace: options.TraceFile = None,
    rate: options.Rate = None,
    clients: options.Clients = None,
    requests: options.Requests = None,
    input_tokens: options.InputTokens = None,
    output_tokens: options.OutputTokens = None,
    turns: options.Turns = None,
    think_time: options.ThinkTime = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, all that its plan has.")
    ] = None,
    # Never from the environment: the key there is one server's, and the URL may be anyone's.
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Sent to the URL as a bearer token.")
    ] = None,
    api_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Send the first key in this file.")
    ] = None,
    seed: options.Seed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Load a running endpoint. For `mixfleet serve`, show measured beside predicted.

    Another endpoint has no plan, and by default gets 8 clients with 1,024 tokens in and 256 out.
    """
    import asyncio

    from mixfleet.api.bench.load import BenchFlags
    from mixfleet.api.bench.run import bench_all
    from mixfleet.api.reports import bench as reports

    if api_key_file:
        if api_key is not None:
            raise InputError("Give --api-key or --api-key-file, not both.")
        api_key = keys_in(api_key_file)[0]
    flags = BenchFlags(
        trace, rate, clients, requests, input_tokens, output_tokens, seed, turns, think_time
    )
    runs = asyncio.run(bench_all(url, api_key, model, flags))
    results = {
        run.model: Result(
            reports.bench_document(run), reports.bench_report(run), reports.bench_warnings(run)
        )
        for run in runs
    }
    print_results(as_json, results)
    if failed := next((run for run in runs if run.measured.failed), None):
        raise MixfleetError(reports.bench_failure(failed))
