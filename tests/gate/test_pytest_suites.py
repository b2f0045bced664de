"""The gate on tests that use pytest-benchmark's fixture."""

import html
import re
import shlex

import pytest
import torch
from existing_project import changes, committed, outcomes, package, put, with_asv
from toy_project import UNTIMED

from support import commit_all

CONFTEST = """
import pytest

@pytest.fixture(scope="session")
def store():
    print("open", file=open(LOG, "a"))
    yield 0.01
    print("closed", file=open(LOG, "a"))

@pytest.fixture
def measure(benchmark):
    return lambda function: benchmark(function)
"""
TESTS = """
import pytest, shop, torch

@pytest.mark.parametrize("n", [1, 2])
def test_sized(benchmark, store, n):
    benchmark.group = "sized"
    with torch.no_grad():
        assert benchmark(shop.sell, store * n, target=n) == n
    assert benchmark.stats.stats.rounds

class TestPedantic:
    def test_with_setup(self, benchmark):
        def setup():
            shop.spend(1)
            return ([1],), {}
        benchmark.pedantic(lambda stock: shop.sell(0.01, stock.pop() + 1), setup=setup, rounds=3)

    def test_counts_its_calls(self, benchmark):
        calls = []
        benchmark.pedantic(lambda: calls.append(shop.spend(0.01)), rounds=5)
        assert len(calls) == 5

    def test_works_only_once(self, benchmark):
        stock = [2]
        benchmark.pedantic(lambda: shop.sell(0.01, stock.pop()), rounds=1, iterations=1)

@pytest.mark.skip("no card")
def test_skipped(benchmark):
    raise AssertionError

def test_no_benchmark():
    raise AssertionError
"""


def test_fixtures_parameters_and_pedantic(gradgauge, tmp_path):
    sell = """
        def sell(seconds, target):
            spend(seconds * ({} if target > 1 else 1))
            return target
        def wait(): spend(1)
    """
    project = committed(tmp_path / "project", {
        "src/shop/__init__.py": package(sell.format(1)),
        "pytest.ini": "[pytest]\naddopts = --benchmark-skip -n 2 -x --benchmark-timer=time.time",
        "tests/conftest.py": f"LOG = {str(tmp_path / 'log')!r}\n{CONFTEST}",
        "tests/test_speed.py": TESTS,
        "tests/test_wrapped.py": "import shop\ndef test_it(measure): measure(shop.wait)",
        "tests/test_other.py": "import a_missing_package",
    })  # fmt: skip
    put(project, {"src/shop/__init__.py": package(sell.format(1.05))})
    finished = gradgauge("compare", "HEAD", "--pytest", "tests", "--budget=600", cwd=project)
    assert finished.status == 1, finished.err
    assert outcomes(project) == {
        "tests/test_speed.py::test_sized 1": "",
        "tests/test_speed.py::test_sized 2": ["time"],
        "tests/test_speed.py::TestPedantic::test_with_setup": ["time"],
        "tests/test_speed.py::TestPedantic::test_counts_its_calls": "",
        "tests/test_speed.py::TestPedantic::test_works_only_once": ["time"],
        "tests/test_speed.py::test_skipped": "still unavailable: the test is skipped: no card",
        "tests/test_wrapped.py::test_it": "",
    }
    slower = [change.time.ratio for change in changes(project).values() if change.regressions()]
    assert slower == pytest.approx([1.05] * 3)
    log = (tmp_path / "log").read_text().split()
    assert log.count("open") == log.count("closed") > 0
    assert not list(project.rglob(".pytest_cache")) + list(project.rglob(".benchmarks"))


def case(name, expected=1):
    return f"def test_{name}(benchmark):\n    assert benchmark(shop.{name}) == {expected}\n"


def shop(**values):
    lines = (f"def {name}(): return {value}\n" for name, value in values.items())
    return "".join(lines)


def test_a_test_that_newly_fails_is_a_regression(gradgauge, tmp_path):
    def suite(edited, *more):
        return (
            "import shop\n" + "".join(map(case, ("wrong", "old", *more))) + case("edited", edited)
        )

    files = {"shop.py": shop(wrong=1, old=2, edited=1), "test_speed.py": suite(1)}
    project = committed(tmp_path, files)
    put(project, {"shop.py": shop(wrong=2, old=2, edited=1), "test_speed.py": suite(2, "absent")})
    finished = gradgauge("compare", "HEAD", "--pytest=test_speed.py", *UNTIMED, cwd=project)
    assert finished.status == 1
    found = {name.partition("::test_")[2]: each for name, each in outcomes(project).items()}
    assert found.pop("old").startswith("still failed")
    assert found == {"wrong": ["status"], "edited": ["status"], "absent": ["status"]}
    assert "assert 2 == 1" in finished.out


def test_tests_inside_the_package_run_each_sides_own_code(gradgauge, tmp_path):
    test = "import shop\ndef test_make(benchmark): benchmark(shop.make)"
    project = committed(tmp_path, {
        "pyproject.toml": '[tool.pytest.ini_options]\naddopts = "--import-mode=importlib"',
        "shop/__init__.py": "import torch\ndef make(): return torch.empty(1)",
        "shop/tests/__init__.py": "",
        "shop/tests/conftest.py": "",
        "shop/tests/test_speed.py": test,
    })  # fmt: skip
    put(project, {"shop/__init__.py": "import torch\ndef make(): return torch.empty(10**6)"})
    assert gradgauge("compare", "HEAD", "--pytest=.", *UNTIMED, cwd=project / "shop").status == 1
    (found,) = (project / "shop/reports/compare").glob("*.md")
    assert "<code>aten.empty</code> takes 4 MB more" in found.read_text()


def test_benchmarks_that_were_not_run_are_no_pass(gradgauge, simple):
    test = "import thirds, torch\ndef test_it(benchmark): benchmark(thirds.third, torch.ones(1))"
    other = """
        import pytest
        @pytest.mark.parametrize("benchmark", [int])
        def test_with_a_namesake(benchmark): benchmark()
    """
    put(simple, {"tests/speed/test_it.py": test, "tests/test_other.py": other})
    commit_all(simple, "With pytest-benchmark")
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=simple)
    assert finished.status == 2
    assert "does not run the tests of pytest-benchmark in tests/speed/test_it.py." in finished.err
    assert "test_it.py" in (simple / "reports/compare/comparison.md").read_text()
    assert "--pytest FOLDER" in gradgauge("init", cwd=simple).out

    settings = simple / "pyproject.toml"
    for line, cases in (('not_gated = ["tests/speed"]', 1), ('pytest = ["tests"]', 2)):
        settings.write_text(f'[tool.gradgauge]\nsuite = "suite"\n{line}')
        assert gradgauge("compare", "HEAD", *UNTIMED, cwd=simple).status == 0
        assert len(outcomes(simple)) == cases


def test_init_gates_the_tests_that_are_there(gradgauge, tmp_path):
    files = {"shop.py": shop(one=1), "tests/test_speed.py": f"import shop\n{case('one')}"}
    project = committed(tmp_path, files)
    refused = gradgauge("compare", "HEAD", cwd=project)
    assert (refused.status, "--pytest FOLDER" in refused.err) == (2, True)
    assert gradgauge("init", cwd=project).status == 0
    assert "pytest-benchmark" in (project / ".github/workflows/gradgauge.yml").read_text()
    put(project, {"shop.py": shop(one=2)})
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 1


@pytest.mark.parametrize(
    ("path", "message"), [("nowhere", "not found: nowhere"), ("shop.py", "there is no benchmark")]
)
def test_a_path_without_benchmarks_is_named(gradgauge, tmp_path, path, message):
    project = committed(tmp_path, {"shop.py": ""})
    finished = gradgauge("compare", "HEAD", "--pytest", path, *UNTIMED, cwd=project)
    assert (finished.status, message in finished.err) == (2, True), finished.err


@pytest.mark.parametrize("suite", ["pytest", "asv", "function"])
def test_the_dashboards_command_confirms_a_regression(gradgauge, tmp_path, suite):
    code = "def sell(x=None): spend({}); return x if x is None else {} * x"
    project, flags = tmp_path / "project", []
    if suite == "asv":
        with_asv(project, code.format(0.01, 1), "def time_sell(): shop.sell()")
    else:
        test = "import shop\ndef test_it(benchmark): benchmark(shop.sell)"
        files = {"tests/test_speed.py": test} if suite == "pytest" else {}
        committed(project, {"shop/__init__.py": package(code.format(0.01, 1))} | files)
        torch.save({"x": torch.ones(3)}, tmp_path / "x.pt")
        own = ["--function=shop:sell", "--inputs=../x.pt", "--dtype=float32", "--workload=captured"]
        flags = ["--pytest=tests"] if suite == "pytest" else own
    put(project, {"shop/__init__.py": package(code.format(0.02, 2))})
    commit_all(project, "Worse")
    assert gradgauge("compare", "HEAD~1", "HEAD", *flags, cwd=project).status == 1
    assert gradgauge("report", "reports/compare", "--out=reports/site", cwd=project).status == 0
    page = (project / "reports/site/index.html").read_text()
    command = html.unescape(re.search("<code>gradgauge (.*?)</code>", page)[1])
    assert gradgauge(*shlex.split(command), cwd=project).status == 1, command
