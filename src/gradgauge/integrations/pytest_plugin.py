"""A pytest plugin that runs a suite's cases under pytest-benchmark.

A test that takes `gradgauge_case` is run once for each case of the suite in its own folder.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import pytest
import torch

from gradgauge import devices
from gradgauge.cases import Filters, select
from gradgauge.declarations.project import find_project
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.suite import load_suite
from gradgauge.engine import evaluate, series_version
from gradgauge.errors import UsageError
from gradgauge.metrics import timing
from gradgauge.metrics.definitions import UNTIMED
from gradgauge.results import known
from gradgauge.results.records import Result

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
    try:
        filters = Filters(*map(metafunc.config.getoption, (*_FILTERS, "quick")))
        project = find_project(folder := metafunc.definition.path.parent)
        suite = load_suite(folder, (project.root / project.source,) if project.root else ())
        for device in filters.devices:
            if not devices.is_timed(device):
                raise UsageError(f"{device} records no times; use `gradgauge run` or `verify`")
            devices.open_device(device)
        groups = select(suite.routines, filters)
    except UsageError as error:
        pytest.fail(str(error), pytrace=False)
    cases = [
        pytest.param(
            (suite.routines[group.setting.routine], replace(group, variants=(variant,))),
            id="-".join(map(str, [*asdict(group.setting).values(), variant])),
        )
        for group in groups
        for variant in group.variants
    ]
    metafunc.parametrize("gradgauge_case", cases, indirect=True)


@pytest.fixture
def gradgauge_case(request: pytest.FixtureRequest) -> Iterator[Callable[[Any], None]]:
    """Call it with the `benchmark` fixture."""
    routine, group = request.param
    budget = timing.QUICK if request.config.getoption("quick") else timing.FULL

    def run(benchmark: Any) -> None:
        def schedule(timers: Mapping[str, timing.Timer], guard: timing.Guard) -> None:
            for name, timer in timers.items():
                with guard(name):
                    _time(benchmark, timer, budget)

        benchmark.group = str(group.setting)
        (result,) = evaluate(routine, group, UNTIMED, schedule=schedule)
        known.excuse([result], find_project(request.path.parent).known_failures)
        benchmark.extra_info.update(_extra_info(routine, result))
        reason = " at ".join(filter(None, (result.reason, result.location)))
        if result.known:
            pytest.xfail(result.known)
        if result.fails_the_run or (result.blames_the_setup and result.role == "subject"):
            pytest.fail(reason, pytrace=False)
        if result.status == "error":
            pytest.xfail(reason)
        if result.status == "unavailable" or (result.role == "subject" and not result.checked):
            pytest.skip(f"{result.status}: {reason}")

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def _time(benchmark: Any, timer: timing.Timer, budget: timing.Budget) -> None:
    def run_and_wait() -> None:
        timer.call.run()
        timer.device.synchronize()

    affordable = int(budget.seconds / max(timer.sample() * timer.calls, 1e-9))
    rounds = max(budget.fewest, min(budget.most, affordable))
    benchmark.pedantic(run_and_wait, teardown=timer.settle, iterations=timer.calls, rounds=rounds)


def _extra_info(routine: Routine, result: Result) -> dict[str, Any]:
    model = devices.open_device(result.setting.device).description().get("model", "")
    workload = routine.workload(result.setting.workload)
    return {
        **asdict(result.setting),
        **{
            key: getattr(result, key)
            for key in ("variant", "role", "status", "reason", "fallbacks")
        },
        "environment": f"torch {torch.__version__} {model}".strip(),
        "versions": {name: series_version(routine, workload, name) for name in ("time", "error")},
        **{name: reading.value for name, reading in result.metrics.items()},
    }
