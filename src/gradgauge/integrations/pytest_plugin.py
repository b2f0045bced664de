"""A pytest plugin that runs a suite's cases under pytest-benchmark.

A test that takes `gradgauge_case` is run once for each case of the suite in its own folder.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import pytest
import torch

from gradgauge import devices
from gradgauge.cases import Filters, select
from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import find_project
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.suite import load_suite
from gradgauge.engine import evaluate, series_version
from gradgauge.metrics import timing
from gradgauge.metrics.definitions import UNTIMED
from gradgauge.results import known
from gradgauge.results.records import Result

_OPTIONS = ("routine", "variant", "workload", "dtype", "device", "threads", "quick")


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add each option as --gradgauge-NAME, and also as --NAME unless the project has that name."""
    parse = parser.parse

    def add(prefix: str, name: str) -> None:
        how: Any = {"action": "store_true"} if name == "quick" else {"action": "append"}
        text = f"as `gradgauge run --{name}`. It is also --{name}, unless that is taken"
        parser.getgroup("gradgauge").addoption(
            f"--{prefix}{name}", dest=f"gradgauge_{name}", help=text, **how
        )

    def parse_with_short_names(args: Any, *more: Any, **keywords: Any) -> Any:
        # Only now is every conftest.py loaded that could define one of them.
        _, unknown = parser.parse_known_and_unknown_args(args)
        for name in {*_OPTIONS} & {word.partition("=")[0].removeprefix("--") for word in unknown}:
            add("", name)
        return parse(args, *more, **keywords)

    with suppress(ValueError, argparse.ArgumentError):  # A second suite's conftest.py.
        for name in _OPTIONS:
            add("gradgauge-", name)
        vars(parser)["parse"] = parse_with_short_names


def _option(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"gradgauge_{name}", None) or (False if name == "quick" else ())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "gradgauge_case" not in metafunc.fixturenames:
        return
    try:
        filters = Filters(*(_option(metafunc.config, name) for name in _OPTIONS))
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
    """Give a function that measures this test's case. Call it with the `benchmark` fixture."""
    routine, group = request.param
    budget = timing.QUICK if _option(request.config, "quick") else timing.FULL

    def run(benchmark: Any) -> None:
        def schedule(timers: Mapping[str, timing.Timer], guard: timing.Guard) -> None:
            for name, timer in timers.items():
                with guard(name):
                    _time(benchmark, timer, budget)

        benchmark.group = str(group.setting)
        (result,) = evaluate(routine, group, (*UNTIMED, "device_time"), schedule=schedule)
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
    # As in `run`, a card is waited for once in each batch of calls, and not after each call.
    ends_a_batch = itertools.cycle([False] * (timer.calls - 1) + [True])

    def run_and_wait() -> None:
        timer.call.run()
        if next(ends_a_batch):
            timer.device.synchronize()

    affordable = int(budget.seconds / max(timer.sample() * timer.calls, 1e-9))
    rounds = max(budget.fewest, min(budget.most, affordable))
    timer.settle()
    benchmark.pedantic(run_and_wait, teardown=timer.settle, iterations=timer.calls, rounds=rounds)


def _extra_info(routine: Routine, result: Result) -> dict[str, Any]:
    model = devices.open_device(result.setting.device).description().get("model", "")
    workload = routine.workload(result.setting.workload)
    return {
        **asdict(result.setting),
        **{
            key: getattr(result, key)
            for key in ("variant", "role", "status", "reason", "fallbacks", "card", "switches")
        },
        "environment": f"torch {torch.__version__} {model}".strip(),
        "versions": {name: series_version(routine, workload, name) for name in ("time", "error")},
        **{name: reading.value for name, reading in result.metrics.items()},
    }
