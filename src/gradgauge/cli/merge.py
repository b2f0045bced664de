"""`gradgauge merge` joins the shards of a run, a comparison or an asv history."""

from pathlib import Path

from gradgauge.cli import gate, measuring
from gradgauge.cli.output import show
from gradgauge.core.errors import UsageError
from gradgauge.gate import record
from gradgauge.results import asv_history, store
from gradgauge.results.folder import RUN_FILES, RunFolder, claimed
from gradgauge.results.records import why_not_vouched


def merge(folders: list[Path], out: Path) -> None:
    def all_have(name: str) -> bool:
        return all((folder / name).is_file() for folder in folders)

    if all_have(asv_history.INDEX_NAME):
        show(f"{out} holds {asv_history.merge_histories(folders, out)} files.")
    elif all_have(record.FILE_NAME):
        parts = [record.read_comparison(folder / record.FILE_NAME) for folder in folders]
        comparison = record.merge_comparisons(parts)
        with gate.comparison_folder(out):
            gate.conclude(comparison, out)
    elif all_have(store.FILE_NAME):
        run = store.merge_runs({each: store.read_run(each / store.FILE_NAME) for each in folders})
        with claimed(out, RUN_FILES, store.FORMAT, store.FORMAT_VERSION):
            folder = RunFolder(out, run)
            folder.save()
            measuring.conclude(folder, why_not_vouched(run.results))
    else:
        names = (store.FILE_NAME, record.FILE_NAME, asv_history.INDEX_NAME)
        held = (
            f"{folder} has {next((n for n in names if (folder / n).is_file()), 'no results')}"
            for folder in folders
        )
        raise UsageError(f"the folders must all be shards of one job, but {' and '.join(held)}")
