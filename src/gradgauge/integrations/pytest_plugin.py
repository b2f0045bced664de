"""A pytest plugin that runs a suite's cases under pytest-benchmark.

A test that takes `gradgauge_case` is run once for each case of the suite in its own folder.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import pytest
import torch

from gradgauge import devices
from gradgauge.cases import Filters, Group, select
from gradgauge.declarations.project import find_project
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.suite import load_suite
from gradgauge.errors import Unavailable, UsageError
from gradgauge.measurements import timing
from gradgauge.measurements.kinds import open_trial, series_version
from gradgauge.results.records import CaseResult
from gradgauge.workers.measure import measure_footprint

_FILTERS = ("routine", "variant", "workload", "dtype", "device", "threads")


def pytest_addoption(parser: pytest.Parser) -> None:
    options = parser.getgroup("gradgauge")
    for name in _FILTERS:
        options.addoption(
            f"--{name}",
            action="append",
            default=[],
            help=f"as `gradgauge run --{name}`; repeatable",
        )
    options.addoption("--quick", action="store_true", help="as `gradgauge run --quick`")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "gradgauge_case" not in metafunc.fixturenames:
        return
    filters = Filters(*map(metafunc.config.getoption, (*_FILTERS, "quick")))
    try:
        project = find_project(folder := metafunc.definition.path.parent)
        suite = load_suite(folder, (project.root / project.source,) if project.root else ())
        for device in filters.devices:
            if not devices.is_timed(device):
                raise UsageError(f"{device} records no times; use `gradgauge run` or `verify`")
            devices.open_device(device)
        groups = select(suite, filters)
    except UsageError as error:
        pytest.fail(str(error), pytrace=False)
    cases = [
        pytest.param(
            (suite.routines[group.setting.routine], group, variant),
            id="-".join(map(str, [*asdict(group.setting).values(), variant])),
        )
        for group in groups
        for variant in group.variants
    ]
    metafunc.parametrize("gradgauge_case", cases, indirect=True)


@pytest.fixture
def gradgauge_case(request: pytest.FixtureRequest) -> Iterator[Callable[[Any], None]]:
    """Call it with the `benchmark` fixture."""
    routine, group, variant = request.param
    budget = timing.QUICK if request.config.getoption("quick") else timing.FULL

    def run(benchmark: Any) -> None:
        result = CaseResult(group.setting, variant, routine.variant(variant).role)
        try:
            _benchmark_case(benchmark, routine, group, result, budget)
        except Unavailable as reason:
            pytest.skip(str(reason))
        except Exception as error:
            if result.role == "subject":
                raise
            result.abandon(error)
            pytest.xfail(result.reason)
        if result.fails_the_run:
            pytest.fail(result.reason, pytrace=False)

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def _benchmark_case(
    benchmark: Any, routine: Routine, group: Group, result: CaseResult, budget: timing.Budget
) -> None:
    trial, variant = open_trial(routine, group.setting), routine.variant(result.variant)
    measure_footprint(trial.prepare(variant), trial.device, result)
    if variant.role != "reference":
        trial.consult_oracle()
        result.judge(trial.verdict(variant))
        trial.forget_oracle()
    model = trial.device.description().get("model", "")
    benchmark.group = str(group.setting)
    benchmark.extra_info.update(
        asdict(group.setting),
        variant=variant.name,
        role=variant.role,
        status=result.status,
        reason=result.reason,
        fallbacks=result.fallbacks,
        environment=f"torch {torch.__version__} {model}".strip(),
        versions={
            name: series_version(routine, trial.workload, name) for name in ("time", "error")
        },
        **{name: metric.value for name, metric in result.metrics.items()},
    )

    timer = timing.Timer(trial.prepare(variant), trial.device)

    def run_and_wait() -> None:
        timer.call.run()
        trial.device.synchronize()

    benchmark.pedantic(
        run_and_wait,
        teardown=timer.settle,
        iterations=timer.calls,
        rounds=timer.rounds(budget, timer.sample()),
    )
