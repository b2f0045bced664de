"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from gradgauge.cases import Filters


def _filter(flag: str, description: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        flag, help=description, show_default=False, rich_help_panel="Filters, each repeatable"
    )
    return option


Names = list[str] | None
Routines = Annotated[Names, _filter("--routine", "A routine's name, or a pattern like 'topk*'.")]
Variants = Annotated[Names, _filter("--variant", "A variant's name or pattern.")]
Workloads = Annotated[Names, _filter("--workload", "A workload's name or pattern.")]
Dtypes = Annotated[Names, _filter("--dtype", "float32, bfloat16, float16 or float64.")]
Devices = Annotated[Names, _filter("--device", "Where to run: cpu unless given.")]
Threads = Annotated[Names, _filter("--threads", "A number of threads, or 'all'.")]
Quick = Annotated[
    bool, typer.Option("--quick", help="Only the small workloads, in float32 on one thread.")
]
Out = Annotated[
    Path, typer.Option(help="The folder for the report. An earlier one in it is replaced.")
]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Only the I-th of N shares of the cases, from 1.")
]
Timeout = Annotated[
    float, typer.Option(min=1, help="Seconds without progress after which a case counts as hung.")
]


def filters(*names: Names, quick: bool = False) -> Filters:
    """From the filter options, in the order that they are defined here."""
    routines, variants, workloads, dtypes, devices, threads = (given or () for given in names)
    return Filters(routines, variants, workloads, dtypes, devices, threads, quick)
