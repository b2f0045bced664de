"""Tests that use the fixture `benchmark`. pytest itself collects them and runs their fixtures.

A case runs in two ways. To be measured, the test gets a fixture that hands its target over and
stays inside that call until all timing is done, so whatever the test has set up around the call
still holds. To be checked, the test runs again with the real fixture, and its assertions count.

A worker keeps pytest's session open between the cases of one file, so that a slow fixture of a
wide scope runs only once. pytest has no public interface for that, and `_Session` holds all that
is private.
"""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from gradgauge.core import pulse
from gradgauge.core.errors import NOT_DECLARED, Unavailable, explain
from gradgauge.core.seeds import seed_everything
from gradgauge.numerics.checks import Check
from gradgauge.subjects.benchmark.definition import definition
from gradgauge.subjects.benchmark.runner import Benchmark, Entry, Imports, Runner
from gradgauge.subjects.driver import CALL_METRICS, Clock, Prepared

_IMPLIED = ("pytestmark", "setup_method", "setup_class", "setup_function", "setup_module")
# These replace the project's own options, which are meant for pytest-benchmark's timer and files.
_OPTIONS = {
    **dict.fromkeys(("benchmark_skip", "benchmark_disable", "benchmark_warmup"), False),
    **dict.fromkeys(("benchmark_compare", "benchmark_cprofile", "benchmark_precision"), None),
    "benchmark_compare_fail": None,
    "benchmark_enable": True,
    "benchmark_max_time": 0,
    "benchmark_min_rounds": 2,
    "dist": "no",
    "maxfail": 0,
}


class PytestRunner(Runner):
    name = "pytest"

    @property
    def root(self) -> Path:
        return Path(self.suites["root"])

    def entries(self, imports: Imports) -> Iterator[Entry]:
        try:
            session = _Session(self, lambda file: imports.begin() or True)
        except (Exception, SystemExit) as error:
            yield self.broken(" ".join(self.suites["pytest"]), explain(error))
            return
        found: dict[str, Entry] = {}
        for (name, label), item in session.items.items():
            entry = self.entry(session.name_of(item.path), name, [])
            found.setdefault(name, entry)["cases"].append(label)
        yield from found.values()
        for path, failure in session.failures.items():
            # Among a project's other tests, one may need a package that is not installed.
            if path.is_dir() or b"bench" in path.read_bytes():
                yield self.broken(session.name_of(path), explain(failure))
        session.close()

    def load(self, entry: Entry, label: str) -> Benchmark:
        file = self.root / entry["module"]
        if not _open or _open[0].wanted != file:
            close()
            if not file.exists():
                raise Unavailable(NOT_DECLARED)
            _open.append(_Session(self, file.__eq__, file))
        session = _open[0]
        for error in (x for path, x in session.failures.items() if file.is_relative_to(path)):
            raise error
        if (item := session.items.get((entry["name"], label))) is None:
            raise Unavailable(session.skipped or NOT_DECLARED)
        return _Case(session, item)


def close() -> None:
    """Tear down the fixtures that this process has kept."""
    while _open:
        _open.pop().close()


class _Session:
    """An open session of pytest, and the plugin through which gradgauge takes part in it.

    Args:
        runner: Has the arguments.
        admits: Says whether to import a file. A text is the reason why that would fail.
        wanted: The one file that it is for, if any.
    """

    def __init__(
        self, runner: PytestRunner, admits: Callable[[Path], bool | str], wanted: Path | None = None
    ) -> None:
        from _pytest.config import _prepareconfig

        self._runner, self._admits, self.wanted = runner, admits, wanted
        self.failures: dict[Path, BaseException] = {}
        self.skipped = ""
        self._replacement: Callable[..., Any] | None = None
        self._outcome: BaseException | None = None
        # A test inside a package is imported from the side's own copy of that package.
        os.environ["PY_IGNORE_IMPORTMISMATCH"] = "1"
        seed_everything(0)  # A module may make random data, which both sides must share.
        with chdir(runner.root):
            self._config = config = _prepareconfig(self._arguments(), [self])
            vars(config.option).update(_OPTIONS, benchmark_storage=tempfile.gettempdir())
            config._do_configure()
            self._session = pytest.Session.from_config(config)
            config.hook.pytest_sessionstart(session=self._session)
            config.hook.pytest_collection(session=self._session)
        self.items = {
            self._key(item): item
            for item in self._session.items
            for fixtures in [getattr(item, "fixturenames", ())]
            if "benchmark" in fixtures and "gradgauge_case" not in fixtures
            if not (hasattr(item, "callspec") and "benchmark" in item.callspec.params)
        }

    def _arguments(self) -> list[str]:
        given, packages = self._runner.suites["pytest"], self._runner.suites["packages"]
        arguments = [*given, "--capture=no", "-o", f"cache_dir={tempfile.mkdtemp()}"]
        arguments += ["--no-cov"] * bool(find_spec("pytest_cov"))
        places = (Path(argument.partition("::")[0]) for argument in given)
        if any(not place.parts or {*place.parts} & {*packages} for place in places):
            arguments.append("--import-mode=prepend")  # The other mode goes round import hooks.
        return arguments

    def name_of(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._runner.root)).as_posix()

    def _key(self, item: Any) -> tuple[str, str]:
        name = item.nodeid.partition("::")[2].partition("[")[0]
        label = item.callspec.id if hasattr(item, "callspec") else ""
        return f"{self.name_of(item.path)}::{name}", label

    def run(self, item: Any, replacement: Callable[..., Any] | None = None) -> BaseException | None:
        """Run a test, and return what it raised. `replacement` stands for `benchmark.pedantic`."""
        self._replacement, self._outcome = replacement, None
        with chdir(self._runner.root):
            self._session._setupstate.teardown_exact(item)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        return self._outcome

    def close(self) -> None:
        with chdir(self._runner.root), suppress(Exception):
            self._session._setupstate.teardown_exact(None)
            self._config._ensure_unconfigure()

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: Any) -> Any:
        if not isinstance(collector, pytest.File):
            return None
        if (admitted := self._admits(collector.path)) is True:
            return None
        if admitted:
            self.failures[collector.path] = ImportError(admitted)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self.skipped = f"its module skips it: {report.longrepr[2]}"

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        if call.when == "collect":
            error = call.excinfo.value
            self.failures[node.path] = error.__cause__ or error

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, Any]:
        report = yield
        error = call.excinfo and call.excinfo.value
        if report.skipped:
            reason = getattr(report, "wasxfail", None) or getattr(error, "msg", "")
            self._outcome = self._outcome or Unavailable(f"the test is skipped: {reason}")
        elif report.failed:
            self._outcome = self._outcome or error or AssertionError(report.longreprtext)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        fixture, replacement = (yield), self._replacement
        if fixturedef.argname == "benchmark" and replacement and hasattr(fixture, "pedantic"):

            def call(_: Any, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
                return replacement(target, args, kwargs, rounds=sys.maxsize)

            methods = {"__call__": call, "pedantic": staticmethod(replacement)}
            vars(fixture)["skipped"] = True  # Or it would warn that it was not used.
            fixture.__class__ = type("Measuring", (type(fixture),), methods)
        return fixture


_open: list[_Session] = []


class _Case(Benchmark):
    metrics = CALL_METRICS

    def __init__(self, session: _Session, item: Any) -> None:
        self._session, self._item = session, item
        self.definition = definition(item.function, (*_IMPLIED, *item.fixturenames))

    def run(self, measure: Callable[[Prepared], None], seed: int, clock: Clock) -> None:
        def repeatedly(work: Prepared, repeats: bool) -> bool:
            if repeats:
                measure(work)
            return repeats

        if not self._visit(seed, repeatedly):
            # A target that the test calls just once may not work twice, so the test runs each time.
            rerun = partial(self._visit, seed, lambda work, _: work.run())
            seconds = partial(self._visit, seed, lambda work, _: clock(work.run))
            measure(Prepared(rerun, single_use=True, reading=seconds))

    def check(self, seed: int) -> list[Check]:
        seed_everything(seed)
        if isinstance(error := self._session.run(self._item), Unavailable):
            raise error
        return [Check.that("the test", error is None, f"fails: {error and explain(error)}")]

    def _visit(self, seed: int, use: Callable[[Prepared, bool], Any]) -> Any:
        """Run the test. `use` gets its target and whether that repeats, and gives the answer."""
        answers: list[Any] = []
        raised: list[BaseException] = []

        def pedantic(
            target: Callable[..., Any],
            args: Any = (),
            kwargs: Any = None,
            setup: Callable[[], Any] | None = None,
            teardown: Callable[..., Any] | None = None,
            rounds: int = 1,
            warmup_rounds: int = 0,
            iterations: int = 1,
        ) -> Any:
            if answers:
                raise RuntimeError("a test can use `benchmark` only once")
            lent = _Target(target, args, kwargs or {}, setup, teardown, seed)
            repeats = bool(setup or teardown) or (rounds + warmup_rounds) * iterations > 1
            try:
                # `check` runs with the project's own filters.
                with warnings.catch_warnings(action="ignore"), lent.set_up() as work:
                    answers.append(use(work, repeats))
            except Exception as error:
                raised.append(error)
                raise
            return lent.result

        pulse.beat()
        seed_everything(seed)
        error = self._session.run(self._item, pedantic)
        if raised or not answers:
            raise (raised or [error or Unavailable("the test never calls `benchmark`")])[0]
        return answers[0]


@dataclass
class _Target:
    """The function that a test gives to `benchmark`, with what must run around each call."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    setup: Callable[[], Any] | None
    teardown: Callable[..., Any] | None
    seed: int
    result: Any = None

    @contextmanager
    def set_up(self) -> Iterator[Prepared]:
        self._set_up()
        try:
            yield Prepared(self._call, self._refresh, bool(self.setup or self.teardown))
        finally:
            self._tear_down()

    def _call(self) -> None:
        self.result = None  # Or two results would be held at once.
        self.result = self._bound()

    def _set_up(self) -> None:
        if self.setup:
            seed_everything(self.seed)
            self.args, self.kwargs = self.setup() or (self.args, self.kwargs)
        self._bound = partial(self.function, *self.args, **self.kwargs)

    def _tear_down(self) -> None:
        if self.teardown:
            self.teardown(*self.args, **self.kwargs)

    def _refresh(self) -> None:
        pulse.beat()
        self._tear_down()
        self._set_up()
