"""The list of an optimizer's checks, apart from those of its path.

To add one, write a function that takes a `Run` and returns a `Check` or yields several. Then add a
line to `CHECKS` that says in which runs it applies.
"""

from collections.abc import Callable, Iterable

from gradgauge.declarations.scenario import ONE_BUFFER
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.numerics.checks import Check
from gradgauge.subjects.optimizer import conventions, invariants, low_precision, modes, side_effects
from gradgauge.subjects.optimizer.run import Run

CHECKS: dict[Callable[[Run], Check | Iterable[Check]], Callable[[Run], object]] = {
    side_effects.check_closure: lambda run: run.scenario.closure,
    side_effects.check_gradients: lambda run: run.stepper.watched_gradients,
    side_effects.check_parameters: lambda run: True,
    side_effects.check_views: lambda run: run.scenario.layout == ONE_BUFFER,
    low_precision.check_rounding: lambda run: run.studies("rounding"),
    low_precision.check_decay: lambda run: run.studies("decay"),
    conventions.check_conventions: lambda run: run.studies("conventions"),
    modes.check_modes: lambda run: run.studies("descent") and run.stepper.has_modes,
    invariants.check_descent: lambda run: run.tests_its_own_formula and run.studies("descent"),
    invariants.check_rate: lambda run: run.tests_its_own_formula and run.studies("rate"),
    invariants.check_grouping: lambda run: run.tests_its_own_formula and run.scenario.groups,
}


def checks_of(run: Run) -> list[Check]:
    """Return the verdict of each check that applies to this run."""
    checks: list[Check] = []
    with uncompiled():
        for found in (check(run) for check, applies in CHECKS.items() if applies(run)):
            checks += [found] if isinstance(found, Check) else found
    return checks
