"""The `mixfleet` command."""

import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mixfleet.api.cli.output import note
from mixfleet.common.errors import InputError, MixfleetError

# In the order of --help. Each is a module in `commands`, with a function named `command`.
_COMMANDS = (
    "probe",
    "doctor",
    "plan",
    "diff",
    "serve",
    "gateway",
    "fetch",
    "simulate",
    "bench",
    "validate",
    "tune-draft",
    "export",
    "estimate",
    "model",
    "cards",
    "calibrate",
    "schema",
)


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        """Clear each switch's metavar, or the help would show <bool> as if it took a value."""
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a second --model, which would otherwise take the place of the first."""
        *_, typed = self.make_parser(ctx).parse_args(list(args))
        if sum(parameter.name == "model" for parameter in typed) > 1:
            raise InputError(
                "--model is given twice, and takes one. To serve several models, list them under "
                "'models' in the fleet file."
            )
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Plan and serve large language models on a fleet of unlike cards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for name in _COMMANDS:
    module = import_module(f"mixfleet.api.cli.commands.{name.replace('-', '_')}")
    app.command(name, cls=_Command)(module.command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mixfleet {version('mixfleet')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can show bars and names
    try:
        app()
    except MixfleetError as error:
        note(f"error: {error}")
        sys.exit(error.exit_code)
