"""`gradgauge merge`."""

from pathlib import Path
from typing import Annotated

import typer

from gradgauge.cli.gate import claim_comparison_folder, conclude
from gradgauge.cli.output import console
from gradgauge.errors import UsageError
from gradgauge.gate import record
from gradgauge.results import asv_history


def merge(
    folders: Annotated[
        list[Path],
        typer.Argument(help="The shards' folders: all of `compare`, or all of asv results."),
    ],
    out: Annotated[
        Path, typer.Option(help="The folder for the whole. asv results in it are kept.")
    ],
) -> None:
    """Join what the shards of a job measured. For comparisons, exits as `compare` does."""
    if all((folder / asv_history.INDEX_NAME).is_file() for folder in folders):
        console.print(f"{out} holds {asv_history.merge_histories(folders, out)} files.")
        return
    for folder in folders:
        if not (folder / record.FILE_NAME).is_file():
            raise UsageError(
                f"{folder} has no {record.FILE_NAME}, and not all of the folders are asv's. For "
                "the results of `run` or `verify`, gradgauge.load takes several folders."
            )
    parts = [record.read_comparison(folder / record.FILE_NAME) for folder in folders]
    whole = record.merge_comparisons(parts)
    claim_comparison_folder(out)
    conclude(whole, out)
