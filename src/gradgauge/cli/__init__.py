"""The command line. It exits 0 if all is well, 1 if a subject is not, and 2 if it cannot tell."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from gradgauge.cli import gate
from gradgauge.cli.devices import list_devices
from gradgauge.cli.init import init
from gradgauge.cli.listing import list_cases
from gradgauge.cli.merge import merge
from gradgauge.cli.output import errors
from gradgauge.cli.report import report
from gradgauge.cli.run import run
from gradgauge.cli.verify import verify
from gradgauge.errors import UsageError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("run")(run)
app.command("verify")(verify)
app.command("compare")(gate.compare)
app.command("bisect")(gate.bisect)
app.command("calibrate")(gate.calibrate)
app.command("report")(report)
app.command("merge")(merge)
app.command("list")(list_cases)
app.command("devices")(list_devices)
app.command("init")(init)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gradgauge {metadata.version('gradgauge')}")
        raise typer.Exit


@app.callback()
def _gradgauge(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Speed, memory and numerical accuracy of PyTorch optimizers and gradient routines."""


def main() -> None:
    try:
        app(prog_name="gradgauge")
    except UsageError as error:
        errors.print(f"gradgauge: {error}", soft_wrap=True)
        sys.exit(2)
