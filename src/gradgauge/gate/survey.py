"""Memory, error and status of each subject in one tree. They repeat exactly, so once is enough."""

import compileall
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from gradgauge.cases import Group
from gradgauge.declarations.suite import Suite
from gradgauge.gate.trees import Tree
from gradgauge.measurements.kinds import open_trial
from gradgauge.results.records import CaseResult
from gradgauge.workers.job import SHARED_FAILURE, Job
from gradgauge.workers.measure import check_accuracy, measure_footprint
from gradgauge.workers.supervisor import run_groups

_IMPORT_FAILURE = "does not import: "


def survey(
    suite: Suite, groups: list[Group], trees: list[Tree], timeout: float
) -> list[list[CaseResult]]:
    """Each tree's results, in the order of the groups. Nothing is timed, so they run at once."""
    stop = threading.Event()

    def of_tree(tree: Tree) -> list[CaseResult]:
        results: list[CaseResult] = []
        task = partial(_survey_group, tree=tree)
        batches = run_groups(
            suite, groups, task, timeout, per_worker=len(groups), setup=tree.activate, stop=stop
        )
        with closing(batches):
            for batch in batches:
                results += batch
        return results

    with ThreadPoolExecutor(len(trees)) as pool:
        try:
            return list(pool.map(of_tree, trees))
        finally:
            stop.set()


def fails_to_import(result: CaseResult) -> bool:
    # Declarations that import the package themselves fail before any variant is reached.
    return result.reason.startswith((_IMPORT_FAILURE, f"{SHARED_FAILURE}crashed"))


def _survey_group(job: Job, tree: Tree) -> None:
    with job.shared():
        for variant, result in job.remaining():
            job.announce(variant.name)
            try:
                variant.load()
            except (Exception, SystemExit) as error:
                result.abandon(error, _IMPORT_FAILURE)
        job.back_to_shared_work()
        trial = open_trial(job.routine, job.setting)
        for variant, result in job.remaining():
            with job.blaming(variant.name):
                measure_footprint(trial.prepare(variant), trial.device, result)
        check_accuracy(job, trial)
        for _, result in job.remaining():
            result.imported = tree.proof()
        for name in tree.proof():  # Each of the many workers to come would compile it again.
            compileall.compile_file(tree.folder / name, quiet=2)
