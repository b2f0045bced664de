"""The program of a worker, and the requests that it answers.

A request is `[operation, arguments]`, and names a method of `Service`. A reply is `["answer",
value]`, `["refusal", message]` if the command must end, or `["lost", message]` if this worker can
measure nothing.
"""

import compileall
import faulthandler
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from gradgauge import devices, engine
from gradgauge.cases import Filters, Group, Setting, select
from gradgauge.core import pulse
from gradgauge.core.errors import (
    NOT_DECLARED,
    DeviceLost,
    Unavailable,
    Unloadable,
    UsageError,
    command_failure,
    describe,
    explain,
)
from gradgauge.core.files import digest, relative_name
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.devices.base import absent
from gradgauge.execution import outputs, turns
from gradgauge.execution.tree import Tree
from gradgauge.metrics import timing
from gradgauge.metrics.memory import keep_freed_memory
from gradgauge.reproducing.saving import replay_and_shrink
from gradgauge.results.records import Result, encode
from gradgauge.results.watching import INSTALLED, PACKAGE
from gradgauge.source import Source
from gradgauge.subjects.benchmark.declaring import BenchmarkRoutine, runner, tear_down_fixtures
from gradgauge.subjects.benchmark.runner import Entry, Imports, RunnerName


def serve(start: str, connection: Connection, cells: Any) -> None:
    """Set up a new worker from the JSON in `start`, and answer requests until it is ended."""
    settings = json.loads(start)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    if os.name == "posix":
        os.setsid()
    os.environ.clear()  # The fork server's own dates from when it started.
    os.environ.update(settings["variables"])
    tempfile.tempdir = None
    with Path(settings["log"]).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout, sys.stderr = (Path(settings["log"]).open("a", 1, "utf-8") for _ in range(2))  # noqa: SIM115
    faulthandler.enable(2)
    if sys.platform == "linux":  # Or a library's named semaphores would outlive a killed worker.
        multiprocessing.set_start_method("fork", force=True)
    tree = settings["tree"] and Tree(**settings["tree"])
    pulse.attach(cells)
    service = Service(Source(**settings["source"]), tree, connection)
    while True:
        operation, arguments = json.loads(connection.recv_bytes())
        pulse.allow(None)
        try:
            service.reply(getattr(service, operation)(**arguments))
        except (Unloadable, DeviceLost) as error:
            service.reply(str(error), "lost")
        except Exception as error:
            service.reply(command_failure(error), "refusal")


def _declares(routine: Routine, workload: str) -> bool:
    with suppress(KeyError):
        return bool(routine.workload(workload))
    return False


def _exists(variant: Variant) -> bool:
    """Code that does not import exists, and its cases will say what is wrong with it."""
    try:
        variant.resolved()
    except (Exception, SystemExit) as error:
        return not isinstance(error, Unavailable)
    return True


class Service:
    def __init__(self, source: Source, tree: Tree | None, connection: Connection):
        self._source, self._tree, self._connection = source, tree, connection
        self._preloaded, self._known_modules = set(sys.modules), set[str]()
        self._compiled: set[str] = set()
        if tree is not None:
            tree.activate()
            if source.existing:
                tree.pass_on()
            torch.manual_seed(0)  # A suite that makes random examples must make the same twice.

    def reply(self, content: Any, kind: str = "answer") -> None:
        self._connection.send_bytes(json.dumps([kind, content]).encode())

    def examine(self) -> Any:
        return self._source.examine()

    def describe_device(self, name: str) -> dict[str, Any]:
        try:
            device = devices.open_device(name)
            device.activate()
            return device.description()
        except UsageError:
            raise
        except Exception as error:
            raise absent(name, f"{describe(error)}. Check its driver and toolkit.") from None

    def subjects(self, filters: dict[str, Any]) -> list[dict[str, Any]]:
        """List the subjects. Each says whether its code exists, and has its first chosen case."""
        found = []
        for routine in self._routines.values():
            groups = []
            with suppress(UsageError):
                groups = select({routine.name: routine}, Filters(**filters))
            for variant in (each for each in routine.variants if each.role == "subject"):
                cases = (asdict(g.setting) for g in groups if variant.name in g.variants)
                entry = {"key": [routine.name, variant.name], "case": next(cases, None)}
                found.append(entry | {"exists": _exists(variant)})
        return found

    def benchmarks(self, name: RunnerName, lost: list[tuple[int, str]]) -> list[Entry]:
        """Import the suite of one tool, and list its benchmarks. `lost` is as in `Imports`."""
        assert self._source.existing is not None
        return list(runner(name, self._source.existing).entries(Imports(dict(lost))))

    def imports(self, package: str) -> bool:
        with suppress(Exception, SystemExit):
            return bool(import_module(package))
        return False

    def close(self) -> None:
        tear_down_fixtures()

    def evaluate(
        self,
        group: Any,
        metrics: list[str],
        thorough: bool = False,
        seconds: float | None = None,
        record: str = "",
    ) -> dict[str, Any]:
        """Measure a group, timing each variant for about so many `seconds` if they are given.

        `record` names an entry of `outputs.RECORDS`, which notes more of each variant for the gate.
        """
        visit = outputs.RECORDS.get(record)
        run = partial(engine.evaluate, metrics=metrics, thorough=thorough, visit=visit)
        return self._results(group, run, None if seconds is None else timing.Budget(seconds))

    def save_outputs(self, group: Any, folder: str) -> dict[str, Any]:
        return self._results(group, partial(outputs.save, Path(folder)))

    def compare_outputs(self, group: Any, folder: str, limits: Any) -> dict[str, Any]:
        return self._results(group, partial(outputs.compare, Path(folder), limits))

    def take_turns(self, group: Any, cores: list[int]) -> dict[str, Any]:
        """Time the variants whenever the parent asks, in turns with another version's worker.

        The first reply has the rough cost of a run of each, once they are warm. Each further
        request names a function of `turns.REQUESTS`, and any other request ends the group.
        """

        def schedule(timers: Mapping[str, timing.Timer], guard: timing.Guard) -> None:
            with turns.pinned(cores):
                self.reply({"ready": {name: each.cost for name, each in timers.items()}})
                while (request := json.loads(self._connection.recv_bytes()))[0] in turns.REQUESTS:
                    name, answer = request[1].pop("variant"), None
                    with guard(name):
                        answer = turns.REQUESTS[request[0]](timers[name], **request[1])
                    self.reply(answer)

        with turns.own_memory_layout():
            return self._results(group, partial(engine.evaluate, metrics=()), schedule)

    def search(self, group: Any, seconds: float, folder: str) -> dict[str, Any]:
        """Search for the worst small input of the group's variant, and save it in `folder`."""
        from gradgauge.reproducing.hunt import search  # Hypothesis is slow to import.

        def run(routine: Routine, group: Group, announce: Any, **_: Any) -> list[Result]:
            return [search(routine, group, seconds, Path(folder), announce)]

        return self._results(group, run)

    def shrink(self, group: Any, folder: str) -> dict[str, Any]:
        """Replay the source's recorded call. If it fails, save the smallest call that does."""

        def run(routine: Routine, group: Group, announce: Any, **_: Any) -> list[Result]:
            path = Path(str(self._source.saved_case))
            return [replay_and_shrink(path, group, Path(folder), announce)]

        return self._results(group, run)

    def _results(self, stored: Any, run: Any, schedule: Any = None) -> dict[str, Any]:
        group = Group(Setting(**stored["setting"]), tuple(stored["variants"]), stored["seed"])
        routine, device = self._routines.get(group.setting.routine), group.setting.device
        if routine is None or not set(group.variants) <= {each.name for each in routine.variants}:
            raise Unloadable(f"this version does not declare {group.setting}")
        if self._tree and not _declares(routine, group.setting.workload):
            lacking = [Result(group.setting, n, routine.variant(n).role) for n in group.variants]
            for result in lacking:
                result.abandon(NOT_DECLARED, "workload")
            return {"results": list(map(encode, lacking)), "files": {}}

        if self._tree and not isinstance(routine, BenchmarkRoutine):
            keep_freed_memory()  # Page faults would take most of the time of a large case.

        def announce(variant: str | None) -> None:
            pulse.beat(pulse.SHARED_WORK if variant is None else group.variants.index(variant))

        results: list[Result] = run(routine, group, schedule=schedule, announce=announce)
        announce(None)
        imported = self._tree.proof() if self._tree else None
        for result in results:
            result.imported = imported if result.measurable else None
            result.executed = result.executed and self._users_files(result.executed)
            if device == "npu-standin":  # torch's messages would call the stand-in an NPU.
                result.reason = re.sub(r"\bnpu\b(:0)?(?!-)", device, result.reason)
        for name in imported.keys() - self._compiled if imported and not schedule else ():
            assert self._tree is not None  # Each of the workers to come would compile it again.
            compileall.compile_file(Path(self._tree.folder, name), quiet=2)
            self._compiled.add(name)
        return {"results": list(map(encode, results)), "files": self._new_files()}

    @cached_property
    def _routines(self) -> dict[str, Routine]:
        try:
            return self._source.routines()
        except Exception as error:
            raise Unloadable(error if isinstance(error, UsageError) else explain(error)) from None

    def _users_files(self, files: list[str]) -> list[str]:
        assert self._tree is not None
        folder, harness = self._tree.folder, Path(engine.__file__).parent
        paths = (Path(file) for file in files if not file.startswith((*INSTALLED, PACKAGE, "<")))
        return [file for file in files if file.startswith(PACKAGE)] + [
            path.relative_to(folder).as_posix()
            if path.is_relative_to(folder)
            else str(path.resolve())
            for path in paths
            if not path.is_relative_to(harness)
        ]

    def _new_files(self) -> dict[str, str]:
        """Return digests of the user's modules that are new since the last reply, and new packages.

        A package's digest is left empty. The parent takes it once, instead of every worker.
        """
        new = set() if self._tree else sys.modules.keys() - self._known_modules
        self._known_modules |= new
        made = tempfile.gettempdir(), os.environ.get("TORCHINDUCTOR_CACHE_DIR", "\0")
        found = {}
        for name in new:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if file and not file.startswith(made) and not name.startswith("__"):
                if (package := name.partition(".")[0]) not in sys.stdlib_module_names:
                    found[PACKAGE + package] = ""
                if name not in self._preloaded and not file.startswith(INSTALLED):
                    found[relative_name(file)] = digest(Path(file))
        return found
