"""Describes the code to test as plain data, from which any process can build its routines."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gradgauge.cases import Setting, matching
from gradgauge.core.errors import UsageError, describe
from gradgauge.core.tensor_files import read_inputs, read_tensors
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.suite import load_suite, make_importable
from gradgauge.engine import open_driver
from gradgauge.reproducing.recorded import RecordedCall
from gradgauge.reproducing.saved_case import read_case
from gradgauge.subjects.benchmark.declaring import declare_benchmarks
from gradgauge.subjects.benchmark.runner import Suites
from gradgauge.subjects.captured import with_captured
from gradgauge.subjects.function import kernelbench
from gradgauge.subjects.function.declaring import declare_function
from gradgauge.subjects.function.examining import Sweep, examine_function
from gradgauge.subjects.function.subject import Function, Usage
from gradgauge.subjects.optimizer.declaring import (
    declare_library,
    declare_optimizer,
    examine_library,
    examine_optimizer,
    is_pattern,
)
from gradgauge.subjects.targets import Target, Targets


@dataclass(frozen=True)
class Source:
    """The code to test.

    The fields from `optimizer` to `skip` hold those flags as they were typed.
    """

    suite: str = ""
    folders: Sequence[str] = ()  # Where the user's modules are.
    optimizer: str | None = None
    function: Sequence[str] = ()
    against: str | None = None
    inputs: str | None = None
    valid: str | None = None
    option: Sequence[str] = ()
    subject_option: Sequence[str] = ()
    against_option: Sequence[str] = ()
    tolerance: float | None = None
    skip: Sequence[str] = ()
    sweep: str | None = None
    routine: str | None = None  # The declared one that `inputs` are for.
    saved_case: str | None = None
    usage: Any = None  # What `examine` found out.
    existing: Suites | None = None  # The benchmarks for asv and pytest-benchmark.

    def check_flags(self) -> None:
        if self.optimizer and self.function:
            raise UsageError("give --optimizer or --function, not both")
        if self.function:
            self._targets()
            self._sweep()
            return
        for name in (name for name in ("valid", "sweep") if getattr(self, name)):
            raise UsageError(f"--{name} needs --function")
        if self.optimizer:
            self._targets()
            return
        for name in ("against", "subject_option", "against_option", "tolerance", "option"):
            if getattr(self, name) and not (name == "option" and self.inputs):
                raise UsageError(f"--{name.replace('_', '-')} needs --optimizer or --function")
        if self.inputs and not self.routine:
            raise UsageError("--inputs needs one --routine, or --optimizer or --function")

    @property
    def tensor_file(self) -> str | None:
        return None if self.function and kernelbench.names_code(self.inputs) else self.inputs

    def moved(self, to: Callable[[str], str]) -> "Source":
        """Return a copy in which each path has been passed through `to`."""
        paths = {"suite": self.suite, "inputs": self.tensor_file, "saved_case": self.saved_case}
        files: dict[str, Any] = {name: to(path) for name, path in paths.items() if path}
        if self.existing:
            files["existing"] = self.existing | {"root": to(self.existing["root"])}
        return replace(self, folders=list(map(to, self.folders)), **files)

    def examine(self) -> Any:
        """Try the user's code to find out how to declare it.

        This runs it, so call it in a worker.
        """
        make_importable(tuple(map(Path, self.folders)))
        if self.optimizer:
            examine = examine_library if is_pattern(self.optimizer) else examine_optimizer
            return examine(self._targets())
        if self.function:
            return examine_function(self._function({}), self._sweep())
        (routine,) = self.routines().values()
        workload = routine.workloads[0]
        try:
            setting = Setting(
                routine.name, workload.name, "float64", "cpu", torch.get_num_threads()
            )
            open_driver(routine, setting).consult_oracle()
        except Exception as error:
            raise UsageError(
                f"{routine.name} does not take these inputs and options: {describe(error)}"
            ) from None
        return None

    def routines(self) -> dict[str, Routine]:
        make_importable(tuple(map(Path, self.folders)))
        tensors = read_tensors(Path(self.inputs)) if self.inputs and not self.function else {}
        case = read_case(Path(self.saved_case)) if self.saved_case else None
        if isinstance(case, RecordedCall):
            return {case.routine: case.declared()}
        found: list[Routine]
        if is_pattern(self.optimizer):
            found = [*declare_library(self._targets(), self.usage, tensors)]
        elif self.optimizer:
            found = [declare_optimizer(self._targets(), self.usage, tensors)]
        elif self.function:
            found = [declare_function(self._function(self.usage))]
        else:
            found = list(load_suite(Path(self.suite)).routines.values()) if self.suite else []
            found += declare_benchmarks(self.existing) if self.existing else ()
        if self.routine:
            found = [with_captured(_named(self.routine, found), tensors, _keywords(self.option))]
        if case:
            found = [case.added_to(_named(case.routine, found))]
        if self.skip:
            names = [part for text in self.skip for part in text.split(",")]
            found = [replace(routine, skip=(*routine.skip, *names)) for routine in found]
        return {routine.name: routine for routine in found}

    def _function(self, usage: Usage) -> Function:
        *_, inputs = kernelbench.completed(self.function, self.against, self.inputs)
        given = read_inputs(Path(self.tensor_file)) if self.tensor_file else inputs
        return Function(self._targets(), given, self.valid, usage)

    def _sweep(self) -> Sweep | None:
        if self.sweep is None:
            return None
        name, _, values = (part.strip() for part in self.sweep.partition("="))
        sizes = values.strip("[]()").replace(",", " ").split()
        if not (name and sizes and all(re.fullmatch(r"\d[\d_]*", size) for size in sizes)):
            raise UsageError(
                f"write --sweep as NAME=SIZES, such as rows=256,1024; got {self.sweep!r}"
            )
        return name, [int(size.replace("_", "")) for size in sizes]

    def _targets(self) -> Targets:
        subjects: list[Target] = [self.optimizer or ""]
        against: Target | None = self.against
        inputs = None
        if self.function:
            subjects, against, inputs = kernelbench.completed(self.function, against, self.inputs)
        for name in filter(None, (*subjects, against, self.valid, not self.tensor_file and inputs)):
            place, _, rest = str(name).rpartition(":")
            parts = [] if place.endswith(".py") else place.split(".")
            parts += [] if is_pattern(self.optimizer) and is_pattern(rest) else rest.split(".")
            if not all(part.isidentifier() for part in parts):
                raise UsageError(f"write {name!r} as MODULE:NAME, such as torch.optim:Adam")
        if self.against_option and not self.against:
            raise UsageError("--against-option needs --against")
        shared, own, theirs = map(
            _keywords, (self.option, self.subject_option, self.against_option)
        )
        for name in sorted(shared.keys() & (own.keys() | theirs.keys()))[:1]:
            raise UsageError(f"{name} is set twice; give --option, or each side its own value")
        return Targets(subjects[0], against, shared, own, theirs, self.tolerance, subjects[1:])


def _named(name: str, routines: list[Routine]) -> Routine:
    by_name = {routine.name: routine for routine in routines}
    first, *others = matching("routine", [name], by_name)
    if others:
        raise UsageError(f"--inputs needs one --routine, and {name!r} fits {1 + len(others)}")
    return by_name[first]


def _keywords(texts: Sequence[str]) -> dict[str, Any]:
    """Parse NAME=VALUE texts. A value is a Python literal, or else text."""
    arguments = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name.isidentifier() and equals and value):
            raise UsageError(f"an option is written NAME=VALUE, such as lr=1e-3; got {text!r}")
        # As text, "false" would count as true.
        literal = {"true": "True", "false": "False", "inf": "1e999"}.get(value.lower(), value)
        try:
            arguments[name] = ast.literal_eval(literal)
        except (ValueError, SyntaxError):
            arguments[name] = value
    return arguments
