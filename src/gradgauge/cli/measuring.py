"""`gradgauge run` and `verify` measure the chosen cases, and write a folder of results."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from gradgauge.cases import Group, Setting, by_device, take_shard, usual_jobs
from gradgauge.cli.options import Selection
from gradgauge.cli.output import INTERRUPTED, Progress, console, show, warn
from gradgauge.cli.planning import Plan, filters_of, make_plan
from gradgauge.core.errors import UsageError
from gradgauge.core.files import PRIVATE, digest, relative_name
from gradgauge.declarations.fingerprint import fingerprint
from gradgauge.execution.cluster import evaluate_on
from gradgauge.execution.pool import Pool
from gradgauge.execution.worker import Environment
from gradgauge.metrics import timing
from gradgauge.metrics.definitions import ACCURACY, USUAL
from gradgauge.reports import files, terminal
from gradgauge.reproducing.recorded import RecordedCall
from gradgauge.reproducing.saved_case import read_case
from gradgauge.results import known, store
from gradgauge.results.environment import hosts_note
from gradgauge.results.folder import PAGE_NAME, RUN_FILES, RunFolder, claimed
from gradgauge.results.records import Result, unused_skips, why_not_vouched
from gradgauge.results.tables import Tables

Batch = tuple[list[Result], dict[str, str]]  # With the files that the workers have imported.


def run(
    selection: Selection, quick: bool, cards: str | None, ray: str | None, **common: Any
) -> None:
    plan = make_plan(selection, filters_of(selection, quick=quick), cards=cards, ray=ray)
    seconds = (timing.QUICK if quick else timing.FULL).seconds
    request = {"operation": "evaluate", "metrics": USUAL, "seconds": seconds}
    _measure("run", plan, request, [quick], jobs=plan.cards, **common)


def verify(
    selection: Selection,
    seed: list[int] | None,
    search: float | None,
    case: Path | None,
    quick: bool,
    jobs: int | None,
    out: Path,
    cards: str | None,
    ray: str | None,
    **common: Any,
) -> None:
    filters, seeds = filters_of(selection, quick=quick, hard=True), list(dict.fromkeys(seed or [0]))
    if search and (case or filters.workloads or len(seeds) > 1):
        raise UsageError(
            "--search makes its own inputs; leave out --case, --workload and further seeds"
        )
    if selection.sweep:
        raise UsageError("--sweep is for `gradgauge run`; verify varies every size by itself")
    if common["write_known_failures"] and (
        search or case or common["fail_fast"] or common["shard"]
    ):
        raise UsageError(
            "--write-known-failures needs a whole run; leave out --search, --case, --fail-fast and "
            "--shard"
        )
    if search and ray is not None:
        raise UsageError("--search saves its cases on this host; leave out --ray")
    recorded = False
    if case:
        saved, seeds = read_case(case), [0]
        variants, dtypes = filters.variants or [saved.variant], filters.dtypes or [saved.dtype]
        filters = replace(filters, routines=(), workloads=(), variants=variants, dtypes=dtypes)
        if recorded := isinstance(saved, RecordedCall):
            filters = replace(filters, devices=filters.devices or [saved.device])
            if list(filters.dtypes) != [saved.dtype] or ray is not None:
                raise UsageError(
                    "an audit's case runs here, in its own dtypes; leave out --dtype and --ray"
                )
        if case.resolve().parent in ((out / store.CASES).resolve(), (out / PRIVATE).resolve()):
            out /= store.REPLAY
    elif search and not selection.function:  # A function is searched in its example's dtype.
        filters = replace(filters, dtypes=filters.dtypes or ["float32"])
    plan = make_plan(selection, filters, saved_case=case, cards=cards, ray=ray)
    groups = _searchable(plan) if search else plan.groups
    plan = replace(plan, groups=[replace(group, seed=each) for each in seeds for group in groups])

    shares = by_device(groups).items()
    workers = {name: jobs or plan.cards.get(name) or usual_jobs(own) for name, own in shares}
    request: dict[str, Any] = {"operation": "evaluate", "metrics": ACCURACY, "thorough": True}
    if search:
        seconds = search / sum(-(-len(own) // workers[name]) for name, own in shares)
        folder = out / (PRIVATE if selection.inputs else store.CASES)
        request = {"operation": "search", "seconds": seconds, "folder": str(folder)}
    elif recorded:
        request = {"operation": "shrink", "folder": str(out)}
    _measure("verify", plan, request, [seeds, search], out=out, jobs=workers, **common)


def _searchable(plan: Plan) -> list[Group]:
    """Return one group for each variant, since each has a search of its own."""
    groups = [
        Group(replace(group.setting, workload="search"), (name,))
        for group in plan.groups
        for routine in [plan.routines[group.setting.routine]]
        for name in group.variants
        if (plan.filters.variants or routine.variant(name).role == "subject")
        and routine.searched_inputs(name, group.setting.dtype)
    ]
    if not groups:
        raise UsageError(
            "nothing to search: no chosen routine declares HardInputs that are searched"
        )
    return list(dict.fromkeys(groups))


def _measure(
    command: str,
    plan: Plan,
    request: dict[str, Any],
    settings: list[Any],
    *,
    out: Path,
    resume: bool,
    shard: str | None,
    timeout: float,
    jobs: dict[str, int],
    fail_fast: bool = False,
    write_known_failures: bool = False,
) -> None:
    groups, source = take_shard(plan.groups, shard), plan.source
    contents = [digest(Path(file)) for file in (source.tensor_file, source.saved_case) if file]
    entries = plan.project.known_failures
    summary = plan.share(shard) | {
        "digest": fingerprint(plan.filters, plan.flags, settings, contents, *entries)
    }
    with claimed(out, RUN_FILES, store.FORMAT, store.FORMAT_VERSION):
        folder = RunFolder(
            out, store.Run(plan.environment(), command=command, plan=summary), resume=resume
        )
        run, interrupted = folder.run, False
        places = {key: place for place, key in enumerate(_keys(groups))}
        done = {result.key for result in run.results}
        left = [group for group in groups if not done.issuperset(_keys([group]))]
        progress = Progress(len(groups), len(groups) - len(left))

        def starting(group: Group) -> None:
            seed = f", seed {group.seed}" * bool(group.seed)
            progress.show(str(group.setting) if command == "run" else group.setting.routine + seed)

        environment, timed = Environment(source, timeout=timeout), command == "run"

        def on_this_host() -> Generator[Batch, None, None]:
            # One device after the other, so that nothing runs beside a timing on the CPU.
            for device, own in by_device(left).items():
                workers, cards = jobs.get(device, 1), plan.cards.get(device, 1)
                with Pool(
                    environment, plan.routines, own, request, workers, timed, starting, cards
                ) as pool:
                    yield from ((results, pool.files) for results in pool)

        def on_the_cluster(address: str) -> Generator[Batch, None, None]:
            with closing(evaluate_on(address, environment, left, request, timed)) as answers:
                for results, digests, machine in answers:
                    if results:
                        starting(Group(results[0].setting, (), results[0].seed))
                        run.place(results, machine)
                    yield results, digests

        batches = on_this_host() if plan.ray is None else on_the_cluster(plan.ray)
        try:
            with progress, closing(batches):
                for results, imported in batches:
                    for result in results:
                        result.flags = plan.flags or None
                        result.saved_case = result.saved_case or source.saved_case
                    known.excuse(results, entries)
                    folder.add(results, imported)
                    if fail_fast and any(result.fails_the_run for result in results):
                        break
        except KeyboardInterrupt:
            interrupted = True
        finally:
            run.results.sort(key=lambda result: places.get(result.key, 0))
            run.complete = places.keys() <= {result.key for result in run.results}
            passing = known.now_passing(run.results, entries) if run.complete else ()
            if notes := [*plan.notes, *hosts_note(run.shards), *passing]:
                run.environment["notes"] = notes
            if run.results:
                folder.save()
        if write_known_failures and run.complete:
            file = plan.project.file or Path("pyproject.toml")
            added = known.append_entries(run.results, file)
            known.excuse(run.results, (*entries, *added))
            folder.save_anew()
            warn(f"Known failures added to {relative_name(file)}: {len(added)}.")
        for name in unused_skips(source.skip, run.results):
            warn(f"--skip {name!r} names no check and no workload here.")
        elsewhere = set(_keys(plan.groups)) - places.keys()
        partly_run = {(setting.routine, variant) for setting, _, variant in elsewhere}
        conclude(
            folder, "" if interrupted else why_not_vouched(run.results, partly_run), interrupted
        )


def conclude(folder: RunFolder, doubt: str, interrupted: bool = False) -> None:
    """Write the report, print it, and exit with the verdict. Printing can fail, so it is second."""
    run = folder.run
    failed = any(result.fails_the_run for result in run.results)
    if run.results:
        tables = Tables.of_run(run)
        files.write_report(run, tables, folder.path, "" if failed else doubt)
        print_tables = terminal.print_run if run.command == "run" else terminal.print_verification
        print_tables(console, tables, folder.path)
        for note in run.environment.get("notes", ()):
            show(note, style="yellow")
        show(f"Report: {folder.path / PAGE_NAME}")
    if interrupted:
        kept = f"{len(run.results)} cases are kept"
        warn(f"Interrupted. {kept}; add --resume to the command to go on.")
    if interrupted or failed:
        raise typer.Exit(INTERRUPTED if interrupted else 1)
    if doubt:
        raise UsageError(doubt)


def _keys(groups: list[Group]) -> list[tuple[Setting, int, str]]:
    return [(group.setting, group.seed, name) for group in groups for name in group.variants]
