"""Listing the benchmarks for asv and pytest-benchmark that two versions have between them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, cast

from gradgauge.core import pulse
from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import Project
from gradgauge.execution.worker import Environment, WorkerLost
from gradgauge.gate.existing import asv_timeout
from gradgauge.gate.sides import with_own_suites, with_usual_suites
from gradgauge.subjects.benchmark.declaring import runner
from gradgauge.subjects.benchmark.runner import Entry, RunnerName, Suites


def list_existing(project: Project, base: Environment, head: Environment) -> Suites:
    """Return the project's suites with every benchmark that either version can run.

    The working tree's benchmarks run on both sides. Those that only the base's own suite has are
    listed too, so that their removal is noticed.
    """
    suites = Suites(
        root=str(project.root), asv=project.asv, timeout=asv_timeout(project),
        pytest=list(project.pytest), entries=[], version="", packages=[],
    )  # fmt: skip
    base, head = (replace(x, source=replace(x.source, existing=suites)) for x in (base, head))
    environments = [with_usual_suites(head), with_usual_suites(base), with_own_suites(base)]
    with ThreadPoolExecutor() as threads:
        now, before, *own = threads.map(_entries, filter(None, environments))
    if not (now or before):
        places = " ".join([*filter(None, [project.asv]), *project.pytest])
        raise UsageError(f"there is no benchmark for asv or pytest-benchmark in {places}")

    found: dict[str, Entry] = {}
    for entry in (entry for entry in now + before if not entry["broken"]):
        cases = found.setdefault(entry["name"], entry)["cases"]
        cases += sorted({*entry["cases"]} - {*cases}, key=entry["cases"].index)
    for earlier in own:
        names, unknown = {e["name"] for e in earlier}, {e["module"] for e in earlier if e["broken"]}
        for entry in found.values():
            entry["is_new"] = entry["name"] not in names and entry["module"] not in unknown
        found |= {e["name"]: e for e in earlier if e["name"] not in found and not e["broken"]}
    # A module that fails at the head needs a line, even if no benchmark of it is known.
    modules = {entry["module"] for entry in found.values()}
    found |= {e["name"]: e for e in now if e["broken"] and e["module"] not in modules}
    failures = [e for entries in (now, before, *own) for e in entries if e["broken"]]
    for entry in found.values():
        own_failures = (e["broken"] for e in failures if e["module"] == entry["module"])
        entry["broken"] = {key: why for each in own_failures for key, why in each.items()}
    return suites | {"entries": list(found.values())}


def _entries(environment: Environment) -> list[Entry]:
    suites = cast(dict[str, Any], environment.source.existing)
    names: tuple[RunnerName, ...] = ("asv", "pytest")
    return [entry for name in names if suites[name] for entry in _listed(environment, name)]


def _listed(environment: Environment, name: RunnerName) -> list[Entry]:
    """Ask workers for the benchmarks, leaving out each module that has cost one its life."""
    assert environment.source.existing is not None
    lost: dict[int, str] = {}
    while True:
        with environment.start() as worker:
            try:
                return list(worker.ask("benchmarks", name=name, lost=list(lost.items())))
            except WorkerLost as loss:
                if worker.activity in (*lost, pulse.LOADING):
                    return [runner(name, environment.source.existing).broken(name, str(loss))]
                lost[worker.activity] = str(loss)
