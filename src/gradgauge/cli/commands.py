"""The commands' options and help. Each imports its work when it runs, so that help is quick."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gradgauge.cli.options import (
    Budget,
    Cards,
    Known,
    Out,
    Pytest,
    Quick,
    Ray,
    Resume,
    SaveInputs,
    ScriptArguments,
    ScriptPath,
    Selection,
    Shard,
    StandIn,
    Steps,
    Stop,
    Timeout,
    with_selection,
)

_TIMEOUT = 300.0
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _work(module: str, *, workers: bool = True) -> Any:
    if workers:  # Their server then imports torch while this process does.
        import_module("gradgauge.execution.server").worker_context()
    return import_module(f"gradgauge.cli.{module}")


def _interpreter(side: str) -> Any:
    return Option(
        metavar="PATH",
        help=f"The Python interpreter or environment for the {side}, in place of this one. It "
        "needs torch and your dependencies, but not gradgauge.",
    )


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gradgauge {import_module('importlib.metadata').version('gradgauge')}")
        raise typer.Exit


@app.callback()
def _gradgauge(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Speed, memory and numerical accuracy of PyTorch optimizers and gradient routines.

    The exit status is 0 if all is well, 1 if the code under test is wrong or has regressed, and 2
    if gradgauge could not tell.
    """


@app.command()
@with_selection
def run(
    selection: Selection,
    quick: Quick = False,
    out: Out = Path("reports/latest"),
    resume: Resume = False,
    shard: Shard = None,
    cards: Cards = None,
    ray: Ray = None,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Measure time, memory and error, and write a report."""
    _work("measuring").run(**locals())


@app.command()
@with_selection
def verify(
    selection: Selection,
    seed: Annotated[
        list[int] | None,
        Option(min=0, max=2**32, help="The seed of the inputs, 0 by default. Repeatable."),
    ] = None,
    search: Annotated[
        float | None,
        Option(
            min=1,
            metavar="SECONDS",
            help="Search this long for the worst small inputs, and save them. It takes the code "
            "under test in float32, unless filters say otherwise.",
        ),
    ] = None,
    case: Annotated[
        Path | None, Option(help="Replay a saved case. One from an audit is also shrunk.")
    ] = None,
    quick: Annotated[
        bool,
        Option(
            "--quick", help="Take one dtype, and no long axes, long runs or pairs of options."
        ),
    ] = False,
    write_known_failures: Annotated[
        bool,
        Option(
            "--write-known-failures",
            help="Add this run's failures to known_failures in pyproject.toml, so that only new "
            "ones fail from now on.",
        ),
    ] = False,
    fail_fast: Annotated[
        bool, Option("--fail-fast", help="Stop at the first failure of the code under test.")
    ] = False,
    jobs: Annotated[
        int | None,
        Option(
            "--jobs", "-j", min=1,
            help="How many workers to run at once. The default is one for each core, or for each "
            "card in use.",
        ),
    ] = None,
    out: Out = Path("reports/verify"),
    resume: Resume = False,
    shard: Shard = None,
    cards: Cards = None,
    ray: Ray = None,
    timeout: Timeout = _TIMEOUT,
) -> None:  # fmt: skip
    """Check accuracy on ordinary and hard inputs."""
    _work("measuring").verify(**locals())


@app.command(context_settings={"allow_interspersed_args": False})
def audit(
    script: ScriptPath,
    arguments: ScriptArguments = None,
    steps: Steps = "3",
    out: Out = Path("reports/audit"),
    known: Known = None,
    save_inputs: SaveInputs = None,
    stop: Stop = False,
    device: StandIn = None,
    until_nan: Annotated[
        bool,
        Option(
            "--until-nan",
            help="Run at full speed until a loss or a gradient is not finite, and audit that step.",
        ),
    ] = False,
) -> None:
    """Replay every operation of a script's training steps in float64, and name the wrong one."""
    _work("audit", workers=False).audit(**locals())


@app.command(context_settings={"allow_interspersed_args": False})
def record(
    script: ScriptPath,
    arguments: ScriptArguments = None,
    steps: Steps = "3",
    out: Annotated[
        Path, Option(help="The folder for the recording. An earlier one in it is replaced.")
    ] = Path("reports/recording"),
    known: Known = None,
    save_inputs: SaveInputs = None,
    stop: Stop = False,
    device: StandIn = None,
) -> None:
    """Record a script's training steps beside a float64 twin, for diff."""
    _work("recording", workers=False).record(**locals())


@app.command()
def diff(
    a: Annotated[Path, Argument(help="The folder of a recording, usually of the trusted run.")],
    b: Annotated[Path, Argument(help="That of the run to compare with it.")],
    out: Out = Path("reports/diff"),
) -> None:
    """Name the first place where two recorded runs part. If they do, exit 1."""
    _work("recording", workers=False).diff(**locals())


@app.command()
@with_selection
def compare(
    selection: Selection,
    base: Annotated[str, Argument(help="The commit to compare with.")],
    head: Annotated[
        str | None, Argument(help="The commit to judge. By default, the working tree.")
    ] = None,
    base_python: Annotated[str | None, _interpreter("base")] = None,
    head_python: Annotated[str | None, _interpreter("head")] = None,
    pytest: Pytest = None,
    accept: Annotated[
        list[str] | None,
        Option(
            metavar="ROUTINE",
            help="Accept that this routine's results change, or that it cannot be compared. "
            "Repeatable.",
        ),
    ] = None,
    budget: Budget = None,
    out: Out = Path("reports/compare"),
    shard: Shard = None,
    cards: Cards = None,
    ray: Ray = None,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Compare two commits or environments in results, time and memory. A regression exits 1.

    It takes your declared routines, and the benchmarks that you have for asv.
    """
    _work("gate").compare(**locals())


@app.command()
@with_selection
def bisect(
    selection: Selection,
    good: Annotated[str, Argument(help="A commit without the regression.")],
    bad: Annotated[str, Argument(help="A later commit with it.")],
    pytest: Pytest = None,
    budget: Budget = None,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Find the commit behind each regression, and exit 1 if there is one."""
    _work("gate").bisect(**locals())


@app.command()
@with_selection
def calibrate(
    selection: Selection,
    seconds: Annotated[
        float, Option(min=0, help="How long to repeat the comparison. It runs at least once.")
    ] = 300,
    pytest: Pytest = None,
    budget: Budget = None,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Measure this machine's false alarms, and the smallest slowdown that it can see."""
    _work("gate").calibrate(**locals())


@app.command()
def report(
    paths: Annotated[
        list[Path],
        Argument(help="Files or folders with results of gradgauge, asv or pytest-benchmark."),
    ],
    out: Annotated[
        Path, Option(help="A new folder for the site, or that of an earlier site.")
    ] = Path("reports/dashboard"),
    asv_site: Annotated[
        Path | None,
        Option(help="The folder of asv's own site, to link to. One beside the results is found."),
    ] = None,
) -> None:
    """Build the dashboard. If a file cannot be read, report the rest and exit 2."""
    _work("report", workers=False).report(**locals())


@app.command()
def merge(
    folders: Annotated[
        list[Path], Argument(help="The shards' folders, all from run, verify, compare or asv.")
    ],
    out: Annotated[Path, Option(help="The folder for the whole. asv results in it are kept.")],
) -> None:
    """Join the shards of a job, and exit as that job would have."""
    _work("merge", workers=False).merge(**locals())


@app.command("list")
@with_selection
def list_cases(
    selection: Selection,
    quick: Quick = False,
    hard: Annotated[bool, Option("--hard", help="Show the cases of verify instead.")] = False,
) -> None:
    """Show the cases that run would measure."""
    _work("listing", workers=False).list_cases(**locals())


@app.command()
def devices(
    check: Annotated[
        str | None,
        Option(
            metavar="DEVICE",
            help="Check on this card, such as npu or cuda, all that has run only on stand-ins. It "
            "takes under ten minutes.",
        ),
    ] = None,
    out: Annotated[Path, Option(help="The file for the results of --check.")] = Path(
        "gradgauge-check.json"
    ),
) -> None:
    """Show the devices, and for a missing one the cause and the remedy."""
    if check is None:
        _work("devices").list_devices()
    else:
        _work("devices").check_device(check, out)


@app.command()
def init(
    package: Annotated[
        str | None, Option(help="The package to measure, if gradgauge does not find it.")
    ] = None,
    origin: Annotated[
        str | None,
        Option(
            "--from",
            metavar="URL",
            help="Where asv and CI install gradgauge from. By default, where this copy came from.",
        ),
    ] = None,
) -> None:
    """Set up a suite, asv, pytest-benchmark and CI in this git repository. No file is replaced."""
    _work("init", workers=False).init(**locals())
