"""The parts of a card's check. Each runs gradgauge's own commands, in processes of their own."""

import json
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from getpass import getuser
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from gradgauge.checkup import assumptions, sample
from gradgauge.core.errors import UsageError
from gradgauge.core.files import read_json
from gradgauge.core.processes import Janitor, describe_status, last_line, run_logged
from gradgauge.devices import is_card, kind_of
from gradgauge.reports import audit
from gradgauge.results import diffs, store
from gradgauge.results.records import host_name

FORMAT, FORMAT_VERSION = "gradgauge-device-check", 1
SECONDS = 570  # For all the parts together.
_MOST_FINDINGS = 40
_FOLDERS = re.compile(r"(?:[A-Za-z]:|~)?(?:[/\\][\w.@+~-]+)+[/\\](?=[\w.])")
Status = Literal["held", "failed", "skipped", "unfinished"]


@dataclass
class Outcome:
    name: str
    status: Status
    detail: str = ""
    findings: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


def anonymous(text: str) -> str:
    """Return the text without folders, and without the names of the host and the user."""
    text = _FOLDERS.sub("", text.replace(str(Path.home()) + "/", "~/"))
    for name in sorted({host_name(), getuser()} - {"root"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "(removed)", text)
    return text


class Checkup:
    """`janitor` gives it a folder, and ends whatever it leaves running."""

    def __init__(self, device: str, janitor: Janitor) -> None:
        self._device, self._janitor, self._folder = device, janitor, Path(janitor.folder)
        self._end = time.monotonic() + SECONDS
        shutil.copy(sample.__file__, self._folder)
        # An empty project stops the search for one, so that the bundled routines are taken.
        (self._folder / "pyproject.toml").touch()

    def outcomes(self, announce: Callable[[str], None]) -> Iterator[Outcome]:
        announce("the assumptions of the back end")
        yield from self._assumptions()
        has_triton = is_card(self._device) and find_spec("triton") is not None
        for name, part, applies in (
            ("a small audit", self._audit, True),
            ("a diff against the CPU", self._diff, True),
            ("time and memory of the routines", self._costs, True),
            ("accuracy of the routines", lambda: self._accuracy("portable"), True),
            ("accuracy of the Triton kernels", lambda: self._accuracy("triton"), has_triton),
        ):
            if not applies:
                yield Outcome(name, "skipped", "there is no Triton for this device")
                continue
            announce(name)
            try:
                found = part()
            except UsageError as error:
                found = Outcome("", "unfinished", str(error))
            found.name = name
            yield found

    def _assumptions(self) -> Iterator[Outcome]:
        status, log = self._run(60, "-m", assumptions.__name__, self._device)
        lines = log.read_text(errors="replace").splitlines()
        found = {each[0]: each for line in lines if line[:2] == '["' for each in [json.loads(line)]}
        for name in map(assumptions.title, assumptions.ASSUMPTIONS):
            yield Outcome(*found.get(name, (name, "unfinished", _ending(status, log))))

    def _audit(self) -> Outcome:
        run, outcome = self._results(90, "audit", *self._script(self._device), "--own")
        facts = run.environment["audit"]
        outcome.detail = outcome.detail if outcome.status == "unfinished" else audit.headline(facts)
        remarks = {c.remark for r in run.results if r.status == "ok" for c in r.checks if c.remark}
        outcome.findings += [f"warning: {remark}" for remark in sorted(remarks)]
        unchecked = {r.setting.routine: r.reason for r in run.results if r.status == "unchecked"}
        outcome.figures |= {"coverage": audit.coverage(facts), "unchecked operators": unchecked}
        return outcome

    def _diff(self) -> Outcome:
        for out, device in (("cpu", "cpu"), ("card", self._device)):
            status, log = self._gradgauge(60, "record", f"--out={out}", *self._script(device))
            if status != 0:
                raise UsageError(_ending(status, log))
        status, log = self._gradgauge(30, "diff", "cpu", "card", "--out=diff")
        if not (file := self._folder / "diff" / diffs.FILE_NAME).exists():
            raise UsageError(_ending(status, log))
        found = diffs.decoded(file, read_json(file))
        statuses: list[Status] = ["held", "failed", "unfinished"]
        lines = [*str(found).splitlines()[1:], *found.notes]
        return Outcome("", statuses[found.status], found.summary, lines)

    def _costs(self) -> Outcome:
        flags = "--quick", f"--device={self._device}", "--variant=portable", "--variant=torch*"
        run, outcome = self._results(120, "run", *flags, "--routine=rmsprop", "--routine=entropy")
        wanted = (
            ("time", "device_time", "peak_memory") if is_card(self._device) else ("operations",)
        )
        for result in (each for each in run.results if each.status == "ok"):
            name = f"{result.setting}, {result.variant}"
            outcome.figures[name] = {key: x.value for key, x in result.metrics.items()}
            if missing := [key for key in wanted if key not in result.metrics]:
                outcome.status = "failed"
                outcome.findings.append(f"{name} has no {', '.join(missing)}")
        return outcome

    def _accuracy(self, variant: str) -> Outcome:
        flags = "--quick", f"--device={self._device}", f"--variant={variant}"
        return self._results(300 if variant == "portable" else 150, "verify", *flags)[1]

    def _script(self, device: str) -> list[str]:
        """Return the arguments of an audit or a recording that trains on this device."""
        if kind_of(device) == "npu-standin":
            return [f"--device={device}", "sample.py", "npu"]
        return ["sample.py", device]

    def _results(self, seconds: float, command: str, *flags: str) -> tuple[store.Run, Outcome]:
        shutil.rmtree(out := self._folder / "results", ignore_errors=True)
        status, log = self._gradgauge(seconds, command, f"--out={out}", *flags)
        if not (out / store.FILE_NAME).exists():
            raise UsageError(_ending(status, log))
        run = store.read_run(out / store.FILE_NAME)
        counts = Counter(each.status for each in run.results if each.role == "subject")
        failures = [f"{x.setting}, {x.variant}: {x.reason}" for x in run.results if x.fails_the_run]
        fallbacks = sorted({name for each in run.results for name in each.fallbacks or ()})
        detail = ", ".join(f"{count} {name}" for name, count in counts.items())
        outcome = Outcome("", "held", detail, failures[:_MOST_FINDINGS], {"fallbacks": fallbacks})
        if failures or status != 0:
            outcome.status = "failed" if failures else "unfinished"
            outcome.detail += f"; {_ending(status, log)}" * (not failures)
        return run, outcome

    def _gradgauge(self, seconds: float, *arguments: str) -> tuple[int | None, Path]:
        return self._run(seconds, "-m", "gradgauge", *arguments)

    def _run(self, seconds: float, *arguments: str) -> tuple[int | None, Path]:
        log, seconds = self._folder / "log", min(seconds, self._end - time.monotonic())
        return run_logged([sys.executable, *arguments], self._janitor, log, seconds), log


def _ending(status: int | None, log: Path) -> str:
    if status is None:
        return "it took too long"
    return f"it ended with {describe_status(status)}: {last_line(log)}"
