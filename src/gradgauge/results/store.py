"""Reading and writing results.json, which docs/results.md describes, and merging shards."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gradgauge.core.errors import UsageError
from gradgauge.core.files import decoding, read_json
from gradgauge.results.records import Result, decode, encode

FORMAT, FORMAT_VERSION = "gradgauge-results", 1
FILE_NAME = "results.json"
# Beside a report: the search's saved cases, a run that is not complete, and a replayed case.
SUBFOLDERS = CASES, PARTIAL, REPLAY = "cases", "partial", "replay"


@dataclass
class Run:
    environment: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    # False until every selected case has been measured.
    complete: bool = False
    command: str = "run"
    # The `shard`, the `devices`, and a `digest` of the selected cases and of the settings.
    plan: dict[str, Any] = field(default_factory=dict)
    # Digests of the files and packages that were measured, so that `--resume` mixes no versions.
    files: dict[str, str] = field(default_factory=dict)
    # The environments of its shards once they are merged, or of a cluster's hosts.
    shards: list[dict[str, Any]] = field(default_factory=list)

    def place(self, results: list[Result], machine: dict[str, Any]) -> None:
        """Note that these results were measured on another host."""
        environment = {k: v for k, v in self.environment.items() if k != "notes"} | machine
        if environment not in self.shards:
            self.shards.append(environment)
        for result in results:
            result.shard = self.shards.index(environment)

    def to_json(self, cases: Iterable[str] | None = None) -> str:
        """Return the run as JSON.

        `cases` may give the results' JSON, if the caller has it already.
        """
        head = {"format": FORMAT, "format_version": FORMAT_VERSION, **vars(self)}
        del head["results"]
        listed = ", ".join(map(case_json, self.results) if cases is None else cases)
        return f'{json.dumps(head, allow_nan=False)[:-1]}, "cases": [{listed}]}}'


def case_json(result: Result) -> str:
    return json.dumps(encode(result), allow_nan=False)


def read_run(path: Path) -> Run:
    return decode_run(path, read_json(path))


def decode_run(path: Path, stored: Any) -> Run:
    with decoding(path, stored, FORMAT, FORMAT_VERSION) as document:
        later = {
            key: document[key] for key in ("command", "plan", "files", "shards") if key in stored
        }
        results = list(map(decode, document["cases"]))
        return Run(dict(document["environment"]), results, document["complete"], **later)


def merge_runs(parts: dict[Path, Run]) -> Run:
    """Join the shards of a run.

    It refuses a missing or unfinished shard, and a case that was measured twice.
    """
    runs = list(parts.values())
    for folder, run in parts.items():
        if not run.complete:
            raise UsageError(f"the run in {folder} was interrupted. Finish it with --resume.")
    if len({(run.command, run.environment.get("commit")) for run in runs}) > 1:
        raise UsageError("these results are not of the same command and commit")
    require_every_shard(run.plan for run in runs if run.plan)
    whole = Run(runs[0].environment, complete=True, command=runs[0].command)
    results: dict[object, Result] = {}
    for run in (run for index, run in enumerate(runs) if run not in runs[:index]):
        for result in run.results:
            if result.key in results:
                name = f"{result.setting}, {result.variant}"
                raise UsageError(f"{name} was measured twice; the shards overlap")
            results[result.key] = replace(result, shard=len(whole.shards) + (result.shard or 0))
        whole.shards += run.shards or [run.environment]
    whole.results = sorted(results.values(), key=lambda result: str(result.setting))
    return whole


def require_every_shard(plans: Iterable[dict[str, Any]]) -> None:
    seen = defaultdict(set)
    for plan in plans:
        index, count = map(int, plan["shard"].split("/"))
        seen[", ".join(plan["devices"]), plan.get("digest"), count].add(index)
    for (devices, _, count), indices in seen.items():
        if missing := set(range(1, count + 1)) - indices:
            raise UsageError(f"shard {min(missing)}/{count} on {devices} is missing")
