"""The gate on suites that were written for asv."""

import json

import pytest
from existing_project import CONFIGURATION, changes, committed, outcomes, package, put, with_asv
from toy_project import UNTIMED

from support import commit_all

EVERY_KIND = """
import os, numpy, torch

class Sized:
    params = [1, 2], ["a"]
    param_names = ["n", "kind"]

    def setup(self, n, kind):
        self.stock = [n]
        shop.spend(1)

    def time_takes_the_only_item(self, n, kind):
        shop.sell(self.stock.pop())

    def teardown(self, n, kind):
        assert len(self.stock) <= 1

class Cached:
    def setup_cache(self):
        with open(LOG, "a") as log:
            print("cached", file=log)
        open("made", "w").close()
        return 3

    def time_uses_the_cache(self, three):
        assert os.path.exists("made")
        shop.spend(three / 100)

    def track_cached(self, three):
        return three

class Skipped:
    def setup(self):
        raise NotImplementedError

    def time_never(self):
        raise AssertionError

def mem_tensor():
    return [torch.empty(shop.SIZE // 1000)]

def peakmem_tensor():
    torch.empty(shop.SIZE)

def peakmem_array():
    numpy.ones(shop.SIZE)

def track_count():
    return shop.COUNT

def track_from_zero():
    return shop.COUNT - 100

def track_falls():
    return -shop.COUNT
"""


def test_every_kind_of_benchmark(gradgauge, tmp_path):
    code = "SIZE, COUNT = {}, {}\ndef sell(n):\n    spend(0.01 * n * {})"
    suite = f"LOG = {str(tmp_path / 'log')!r}\n{EVERY_KIND}"
    project = with_asv(tmp_path / "project", code.format(100_000, 100, 1), suite)
    head = code.format(1_000_000, 105, "(1.05 if n > 1 else 1)")
    put(project, {"shop/__init__.py": package(head)})
    timed = gradgauge("compare", "HEAD", "--routine=*.time_*", "--budget=600", cwd=project)
    assert timed.status == 1, timed.err
    assert outcomes(project) == {
        "suite.Sized.time_takes_the_only_item n=1 kind='a'": "",
        "suite.Sized.time_takes_the_only_item n=2 kind='a'": ["time"],
        "suite.Cached.time_uses_the_cache": "",
        "suite.Skipped.time_never": "still unavailable: its setup skips it",
    }
    slower = changes(project)["suite.Sized.time_takes_the_only_item n=2 kind='a'"]
    assert (slower.time.ratio, slower.base_seconds[0]) == pytest.approx((1.05, 0.02))
    assert (tmp_path / "log").read_text().split() == ["cached"] * 2  # Once for each side.

    others = ("--routine=*.track_*,*mem_*", *UNTIMED)
    finished = gradgauge("compare", "HEAD", *others, cwd=project)
    assert outcomes(project) == {
        "suite.Cached.track_cached": "",
        "suite.mem_tensor": ["tracked"],
        "suite.peakmem_tensor": ["peak_memory"],
        "suite.peakmem_array": ["python_memory"],
        "suite.track_count": ["tracked"],
        "suite.track_from_zero": ["tracked"],
        "suite.track_falls": "",
    }
    assert "its value rose from 100 to 105" in finished.out
    assert "peak memory rose by 3.6 MB" in finished.out
    accepted = gradgauge("compare", "HEAD", "--routine=*count", "--accept=*count", cwd=project)
    assert accepted.status == 0


def test_timeraw_imports_each_sides_own_code(gradgauge, tmp_path, monkeypatch):
    files = {
        "asv.conf.json": "{}",
        "benchmarks/__init__.py": "def timeraw_it(): return 'import shop'",
    }
    project = committed(tmp_path / "project", files | {"shop.py": f"open('{tmp_path}/base', 'w')"})
    put(project, {"shop.py": f"open('{tmp_path}/head', 'w')"})
    monkeypatch.setenv("PYTHONPATH", str(project))
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 0
    assert {"base", "head"} <= {path.name for path in tmp_path.iterdir()}
    assert changes(project)["timeraw_it"].time.pairs == 1


TROUBLE = {
    "benchmarks/broken.py": "import a_missing_package\ndef time_lost(): pass",
    "benchmarks/crashes.py": "import os\nos.abort()",
    "benchmarks/gone.py": "import shop\ndef time_gone(): shop.work()",
    "benchmarks/needs.py": "from shop import work\ndef time_old(): work()",
}


def test_each_kind_of_trouble_has_a_line_and_spares_the_others(gradgauge, tmp_path):
    suite = """
        def time_larger(): shop.make()
        def time_hangs(): shop.wait()
        time_hangs.timeout = 1
        def time_raises(): shop.fragile()
        def time_renamed(): shop.old_name()
        def track_nan(): return shop.VALUE
    """
    base = """
        VALUE = 1.0
        def work(): spend(0.01)
        make = wait = fragile = old_name = work
    """
    project = with_asv(tmp_path, base, suite, **TROUBLE)
    head = """
        VALUE = float("nan")
        def work(): spend(0.01)
        def make(): return torch.empty(10**6)
        def wait(): time.sleep(600)
        def fragile(): raise KeyError("price")
        added = new_name = work
    """
    (project / "benchmarks/gone.py").unlink()
    renamed = (project / "benchmarks/suite.py").read_text().replace("old_", "new_")
    put(project, {
        "shop/__init__.py": package(head),
        "benchmarks/needs.py": (
            "from shop import added, work\ndef time_old(): work()\ndef time_new(): added()"
        ),
        "benchmarks/more.py": "import shop\ndef time_more(): shop.work()",
        "benchmarks/suite.py": renamed,
    })  # fmt: skip
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert finished.status == 1
    found = outcomes(project)
    assert "No module named 'a_missing_package'" in found.pop("benchmarks.broken")
    assert "crashed: SIGABRT" in found.pop("benchmarks.crashes")
    assert "its own form of the benchmark" in found.pop("suite.time_renamed")
    assert found == {
        "gone.time_gone": "not compared, since the head no longer declares it",
        "more.time_more": "the base's suite lacks it, so the new one ran with both versions",
        "needs.time_new": "new",
        "needs.time_old": "",
        "suite.time_larger": ["peak_memory"],
        "suite.time_hangs": ["status"],
        "suite.time_raises": ["status"],
        "suite.track_nan": ["status"],
    }
    assert changes(project)["needs.time_old"].time
    assert "hung: no progress for 1 s (its own timeout)" in finished.out
    assert gradgauge("compare", "HEAD", "--routine=*broken,*old", *UNTIMED, cwd=project).status == 2


SIMPLE = "def time_make(): shop.make()"
SMALL, LARGE = (f"def make(): spend(0.01); return torch.empty({n})" for n in (1, 10**6))
LAYOUTS = {
    "src": ("src", {"pyproject.toml": '[project]\nname = "other-name"'}),
    "declared": ("lib/py", {"setup.cfg": "[options]\npackage_dir =\n    =lib/py"}),
    "namesake": ("python", {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_package_is_found_and_its_installed_copy_is_not_used(
    gradgauge, tmp_path, monkeypatch, layout
):
    source, metadata = LAYOUTS[layout]
    files = {
        "perf/asv.conf.json": CONFIGURATION.replace('"."', '"..", "benchmark_dir": "all"'),
        "perf/all/__init__.py": f"import shop\n{SIMPLE}",
        f"{source}/shop/__init__.py": package(SMALL),
    }
    project = committed(tmp_path, files | metadata)
    put(project, {f"{source}/shop/__init__.py": package(LARGE)})
    monkeypatch.syspath_prepend(project / source)  # As an editable install would.
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert (finished.status, outcomes(project)) == (1, {"time_make": ["peak_memory"]})
    assert f"`aten.empty` takes 4 MB more in the same 1 call, at {source}/shop/" in finished.out


def test_a_suite_that_reaches_no_code_of_the_repository_is_no_pass(gradgauge, tmp_path):
    project = with_asv(tmp_path, "", "")
    put(project, {"benchmarks/suite.py": "def time_sum(): sum(range(9))"})
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert (finished.status, "no benchmark imports anything" in finished.err) == (2, True)


def test_a_second_package_whose_installed_copy_would_run_is_no_pass(gradgauge, tmp_path):
    suite = f"import json5\n{SIMPLE}"
    project = with_asv(tmp_path, SMALL, suite, **{"extras/json5/__init__.py": ""})
    put(project, {"extras/json5/__init__.py": "# Changed."})
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert (finished.status, "extras/json5/__init__.py" in finished.err) == (2, True)


def test_a_package_that_needs_its_metadata_is_built_or_refused(gradgauge, tmp_path):
    metadata = '[project]\nname = "shop"\nversion = "1"\n[tool.setuptools]\npackages = ["shop"]'
    asks = "import importlib.metadata\nimportlib.metadata.version('shop')\n"
    project = with_asv(tmp_path, asks + SMALL, SIMPLE, **{"pyproject.toml": metadata})
    put(project, {"shop/__init__.py": package(asks + LARGE)})
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 1
    assert outcomes(project) == {"suite.time_make": ["peak_memory"]}

    put(project, {"setup.py": "raise OSError('no compiler')", "shop/native.c": ""})
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert (finished.status, "cannot build the project" in finished.err) == (2, True)
    assert "no compiler" in finished.err


def test_shards_bisection_and_thresholds(gradgauge, tmp_path):
    project = with_asv(tmp_path, SMALL, f"{SIMPLE}\ndef time_other(): shop.spend(0.01)")
    for subject, code in (("Harmless", f"{SMALL}  # x"), ("Larger", LARGE), ("Later", f"{LARGE} ")):
        put(project, {"shop/__init__.py": package(code)})
        commit_all(project, subject)
    blamed = gradgauge("bisect", "HEAD~3", "HEAD", *UNTIMED, cwd=project)
    assert (blamed.status, "Larger" in blamed.out, "Later" in blamed.out) == (1, True, False)

    shards = [f"reports/{index}" for index in (1, 2)]
    for index, out in enumerate(shards, 1):
        gradgauge("compare", "HEAD~3", f"--shard={index}/2", "--out", out, *UNTIMED, cwd=project)
    merged = gradgauge("merge", *shards, "--out", "reports/compare", cwd=project)
    assert outcomes(project) == {"suite.time_make": ["peak_memory"], "suite.time_other": ""}
    assert "`aten.empty`" in merged.out
    assert gradgauge("report", "reports/compare", cwd=project).status == 0

    put(project, {"pyproject.toml": '[tool.gradgauge.routines."suite.time_make"]\nmemory = 5e6'})
    assert gradgauge("compare", "HEAD~3", *UNTIMED, cwd=project).status == 0


def test_init_keeps_the_suite_and_gates_it_without_its_configuration(gradgauge, tmp_path):
    project = with_asv(tmp_path, SMALL, SIMPLE, **{".gitignore": "asv.conf.json\n__pycache__\n"})
    before = {path: path.read_bytes() for path in project.glob("[ab]*/*.py")}
    assert gradgauge("init", cwd=project).status == 0
    assert before == {path: path.read_bytes() for path in project.glob("[ab]*/*.py")}
    assert (project / "asv.conf.json").read_text() == CONFIGURATION
    assert "verify" not in (project / ".github/workflows/gradgauge.yml").read_text()
    commit_all(project, "Gate")
    (project / "asv.conf.json").unlink()  # As in a fresh clone.
    put(project, {"shop/__init__.py": package(LARGE)})
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 1


def test_a_declared_suite_does_not_hide_the_projects_own(gradgauge, simple):
    files = {"benchmarks/__init__.py": "import thirds, torch\ndef track_it(): return thirds.N"}
    put(simple, files | {"asv.conf.json": json.dumps({"version": 1})})
    source = simple / "src/thirds/__init__.py"
    source.write_text(f"{source.read_text()}N = 1\n")
    commit_all(simple, "With asv")
    source.write_text(source.read_text().replace("N = 1", "N = 2"))
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=simple).status == 1
    assert outcomes(simple) == {"third small": "", "track_it": ["tracked"]}
