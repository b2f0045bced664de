"""Turning a command's options into the suite, the cases and the devices to measure."""

import atexit
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradgauge.cases import Filters, Group, select
from gradgauge.cli.options import Selection
from gradgauge.cli.output import warn
from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import NEEDS_A_SUITE, Project, bundled_suite, find_project
from gradgauge.declarations.routine import Routine
from gradgauge.devices import is_card
from gradgauge.devices.base import interprets_triton
from gradgauge.execution.worker import Environment, describe_device
from gradgauge.gate.layout import packages_in
from gradgauge.gate.listing import list_existing
from gradgauge.gate.trees import exported
from gradgauge.results.environment import describe_environment
from gradgauge.source import Source

_INTERPRETED = "TRITON_INTERPRET is set: Triton's kernels run on no card, and nothing is timed."


@dataclass(frozen=True)
class Plan:
    """All that a command has settled before it starts to measure."""

    project: Project
    source: Source
    routines: dict[str, Routine]
    filters: Filters
    groups: list[Group]
    devices: dict[str, Any]  # Each one's description.
    flags: list[str]  # Those that brought the user's own code or inputs.
    cards: dict[str, int]  # For each device that is a card: how many of this host's to use.
    ray: str | None  # The address of the cluster that measures, if this host does not.
    not_run: str = ""  # In the gate, a sentence about the repository's other benchmarks.
    is_narrowed: bool = False  # Whether the flags have left those out.

    @property
    def notes(self) -> list[str]:
        routines = (self.routines[group.setting.routine] for group in self.groups)
        notes = [routine.note for routine in routines if routine.note]
        return list(dict.fromkeys([*notes, *[_INTERPRETED] * interprets_triton()]))

    def environment(self) -> dict[str, Any]:
        found = describe_environment(self.project, self.devices)
        return found | ({"notes": self.notes} if self.notes else {})

    def share(self, shard: str | None) -> dict[str, Any]:
        """Return the facts by which `merge` can tell that a shard is missing."""
        return {"shard": shard or "1/1", "devices": list(self.filters.devices or ["cpu"])}


def filters_of(selection: Selection, *, quick: bool = False, hard: bool = False) -> Filters:
    kinds = ("routine", "variant", "workload", "dtype", "device", "threads")
    given: list[Any] = [*(getattr(selection, kind) or () for kind in kinds), quick, hard]
    return Filters(*given)


def project_of(selection: Selection) -> Project:
    project = find_project()
    if project.root is None and (selection.optimizer or selection.function):
        return replace(project, root=Path.cwd(), source="src" if Path("src").is_dir() else ".")
    return project


def make_plan(
    selection: Selection,
    filters: Filters,
    project: Project | None = None,
    versions: Sequence[Environment] = (),
    *,
    saved_case: Path | None = None,
    cards: str | None = None,
    ray: str | None = None,
) -> Plan:
    """Load the suite, choose its cases and open their devices, or raise a UsageError.

    Code that the flags name is first tried in a worker, to learn how it is called. The gate gives
    its two `versions`, and has that done in the base, since the head may be broken.
    """
    project, own = project or project_of(selection), selection.own()
    has_target = bool(selection.optimizer or selection.function)
    suite, first = project.suite, versions[0] if versions else Environment()
    if not (suite or has_target or versions):
        if project.given and not saved_case:
            raise UsageError(
                f"{project.file}: {NEEDS_A_SUITE}. Without one, only the gate's commands work"
            )
        if not saved_case:
            warn("No [tool.gradgauge] table names a suite here, so this is the bundled one.")
        suite = bundled_suite()
    unbuilt = versions and (project.build is not None or not (suite or has_target))
    folders = (Path.cwd(),) * bool(own or saved_case) + (
        () if unbuilt else _source_folders(project)
    )
    source = Source(str(suite or ""), list(map(str, folders)), **own)
    if selection.inputs and not has_target and len(filters.routines) == 1:
        source = replace(source, routine=filters.routines[0])
    source.check_flags()
    if versions and project.has_existing_suites:
        source = replace(source, existing=list_existing(project, *versions))
    if own.keys() - {"skip"}:
        trying = replace(first, source=source)
        source = replace(source, usage=trying.ask("trying the code", "examine"))
    elif not (saved_case or versions):
        project.check_routine_names(source.routines())
    source = replace(source, saved_case=str(saved_case) if saved_case else None)
    if ray is not None and cards is not None:
        raise UsageError("give --cards or --ray, not both; Ray uses every card that is free")
    here = filters.devices if ray is None else ()  # A cluster's nodes describe their own.
    described, routines = (
        {name: describe_device(name, first.python) for name in here},
        source.routines(),
    )
    groups, flags = select(routines, filters), selection.own_flags()
    counts = _count_cards(cards, described)
    return Plan(project, source, routines, filters, groups, described, flags, counts, ray)


def _count_cards(asked: str | None, described: dict[str, Any]) -> dict[str, int]:
    present = {name: card["count"] for name, card in described.items() if is_card(name)}
    if asked is None:
        return dict.fromkeys(present, 1)
    if not present or any(":" in name for name in present):
        raise UsageError("--cards needs a kind of card without an index, such as --device npu")
    if (asked := asked.strip().lower()) == "all":
        return present
    if not asked.isdecimal() or not 1 <= int(asked) <= min(present.values()):
        raise UsageError(
            f"--cards takes 'all' or a number from 1 to {min(present.values())}; got {asked!r}. To "
            "choose among the cards, set $ASCEND_RT_VISIBLE_DEVICES or $CUDA_VISIBLE_DEVICES."
        )
    return dict.fromkeys(present, int(asked))


def _source_folders(project: Project) -> tuple[Path, ...]:
    """Return the folders to import the project's packages from, if they are not installed."""
    if project.root is None:
        return ()
    source = project.root / project.source
    if project.build is None:
        return (source,)
    if any(map(find_spec, packages_in(source, project.suite))):
        return ()
    warn("Building the project, which is not installed. `pip install -e .` spares this.")
    stack = ExitStack()
    atexit.register(stack.close)
    tree = stack.enter_context(exported(project, None))
    if tree.build_failure:
        raise UsageError(tree.build_failure)
    return (Path(tree.folder),)
