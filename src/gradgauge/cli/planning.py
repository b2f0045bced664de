"""From a command's options to the suite, the cases and the devices."""

import atexit
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from gradgauge.adhoc.contest import Contest
from gradgauge.adhoc.recipe import Recipe
from gradgauge.cases import Filters, Group, select
from gradgauge.cli.options import Selection, keyword_arguments
from gradgauge.cli.output import errors
from gradgauge.declarations.project import Project, find_project
from gradgauge.declarations.suite import Suite, load_suite
from gradgauge.errors import UsageError
from gradgauge.gate.trees import exported, packages_in
from gradgauge.results.environment import describe_environment
from gradgauge.workers.probe import in_worker, probe


class Plan(NamedTuple):
    project: Project
    suite: Suite
    groups: list[Group]
    devices: dict[str, Any]  # Each one's description.
    flags: list[str]  # Those that brought the user's own code or inputs.

    @property
    def notes(self) -> list[str]:
        routines = (self.suite.routines[group.setting.routine] for group in self.groups)
        return list(dict.fromkeys(routine.note for routine in routines if routine.note))

    def environment(self) -> dict[str, Any]:
        found = describe_environment(self.project, self.devices)
        return found | ({"notes": self.notes} if self.notes else {})


def plan(selection: Selection, filters: Filters, *, base: str | None = None) -> Plan:
    """The gate gives its `base`: the user's code must run there, and may be broken now."""
    project, flags = find_project(), selection.own_flags()
    if (selection.optimizer or selection.function) and project.root is None:
        project = replace(project, root=Path.cwd(), source="src" if Path("src").is_dir() else ".")
    folders = () if base and project.build is not None else _source_folders(project)
    if not flags:
        suite = load_suite(project.suite, folders)
        project.check_routine_names(suite.routines)
    else:
        recipe = _recipe(selection, project, (Path.cwd(), *folders))
        with ExitStack() as stack:
            tree = stack.enter_context(exported(project, base)) if base else None
            recipe = in_worker(
                recipe.examined, "trying the code", setup=tree.activate if tree else None
            )
        suite = recipe.suite()
    described = {name: probe(name) for name in filters.devices}
    return Plan(project, suite, select(suite, filters), described, flags)


def _source_folders(project: Project) -> tuple[Path, ...]:
    """Where the project's packages come from if they are not installed."""
    if project.root is None:
        return ()
    source = project.root / project.source
    if project.build is None:
        return (source,)
    if any(map(find_spec, packages_in(source, project.suite))):
        return ()
    errors.print("Building the project, which is not installed. `pip install -e .` spares this.")
    stack = ExitStack()
    atexit.register(stack.close)
    tree = stack.enter_context(exported(project, None))
    if tree.build_failure:
        raise UsageError(tree.build_failure)
    return (tree.folder,)


def _recipe(selection: Selection, project: Project, folders: tuple[Path, ...]) -> Recipe:
    target, options = selection.optimizer or selection.function, keyword_arguments(selection.option)
    if selection.optimizer and selection.function:
        raise UsageError("give --optimizer or --function, not both")
    if selection.function and not selection.inputs:
        raise UsageError("--function needs --inputs FILE, with a tensor for each of its inputs")
    recipe = Recipe(folders, selection.inputs and selection.inputs.resolve())
    if target is None:
        if (
            selection.against
            or selection.subject_option
            or selection.against_option
            or not selection.inputs
        ):
            raise UsageError(f"{selection.own_flags()[0]} needs --optimizer or --function")
        if len(selection.routine or ()) != 1:
            raise UsageError("--inputs needs one --routine, or --optimizer or --function")
        return replace(
            recipe, declared=(project.suite, (selection.routine or [""])[0]), options=options
        )

    for name in filter(None, (target, selection.against)):
        if name.count(":") != 1 or not all(
            part.isidentifier() for part in name.replace(":", ".").split(".")
        ):
            raise UsageError(f"write {name!r} as MODULE:NAME, such as torch.optim:Adam")
    if selection.against_option and not selection.against:
        raise UsageError("--against-option needs --against")
    own, theirs = map(keyword_arguments, (selection.subject_option, selection.against_option))
    for name in sorted(options.keys() & (own.keys() | theirs.keys()))[:1]:
        raise UsageError(f"{name} is set twice; give --option, or each side its own value")
    contest = Contest(target, selection.against, options, own, theirs)
    return (
        replace(recipe, optimizer=contest)
        if selection.optimizer
        else replace(recipe, function=contest)
    )
