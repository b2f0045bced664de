"""What the gate says about why a case regressed, and what it spares a subject that has."""

import pytest
from existing_project import changes, package, put, with_asv
from toy_project import FAKE_CLOCK, LARGER, RIGHT, UNTIMED, project_with, write

from gradgauge.gate.causes import Version, find_causes
from gradgauge.gate.patience import OUT_OF_TIME
from gradgauge.gate.record import read_comparison
from gradgauge.metrics.profiling import Profile
from support import commit_all


def profiles(*rows):
    """Rows of a name, its caller, its calls and its seconds."""
    profile = Profile([(name, caller, 1, *figures) for name, caller, *figures in rows], {})
    return Version([profile] * 4, {})


STEP = [("a.py:step", "", 1, 1.0), ("a.py:norm", "a.py:step", 1, 1.0)]


def test_extra_calls_are_laid_at_the_caller_in_which_they_begin():
    inside = [("aten.mul", "a.py:norm", 2, 4.0), ("aten.sum", "a.py:norm", 1, 3.0)]
    twice = [(name, caller, 2 * calls, 2 * time) for name, caller, calls, time in STEP[1:] + inside]
    (cause,) = find_causes(profiles(*STEP, *inside), profiles(STEP[0], *twice), 10.0)
    assert (cause.name, cause.base_calls, cause.head_calls) == ("norm", 1, 2)
    assert (cause.within, cause.mostly, cause.share) == ("step", "aten.mul", pytest.approx(0.8))


def test_work_that_has_only_moved_into_a_new_function_is_no_cause():
    base = profiles(("a.py:step", "", 1, 50.0), ("aten.mm", "a.py:step", 1, 100.0))
    head = profiles(
        ("a.py:step", "", 1, 0.0), ("a.py:helper", "a.py:step", 1, 50.0),
        ("aten.mm", "a.py:helper", 1, 100.0), ("aten.clone", "a.py:step", 1, 5.0),
    )  # fmt: skip
    assert [(x.name, x.share) for x in find_causes(base, head, 5.0)] == [("aten.clone", 1.0)]


def test_a_time_that_rises_only_in_some_turns_is_no_sure_cause():
    base = profiles(*STEP)
    noisy = [profiles(("a.py:step", "", 1, time), STEP[1]).profiles[0] for time in (9, 9, 0, 0.5)]
    assert [cause.sure for cause in find_causes(base, Version(noisy, {}), 1.0)] == [False]
    extra = [Profile([*x.rows, ("aten.clone", "a.py:step", 1, 1, 0.5)], {}) for x in noisy]
    assert [cause.name for cause in find_causes(base, Version(extra, {}), 1.0)] == ["aten.clone"]


CODE = """
import copy, numpy

def inner():
    now[0] += 0.01
    {inner}

def loop():
    inner()

def copies():
    x = torch.ones(100_000)
    kept = [x.clone(), x.clone()]
    {copies}

def array():
    {array}
"""
SUITE = """
def time_loop(): shop.loop()
def time_copies(): shop.spend(0.01); shop.copies()
def peakmem_array(): shop.array()
"""


def test_the_report_names_the_operator_or_function_and_its_line(gradgauge, tmp_path):
    project = with_asv(tmp_path, CODE.format(inner="", copies="", array="pass"), SUITE)
    lines = {
        "inner": "now[0] += 0.0005",
        "copies": "more = x.clone(), x.clone()",
        "array": "numpy.ones(10**6)",
    }
    put(project, {"shop/__init__.py": (source := package(CODE.format(**lines)))})
    place = {
        name: f"shop/__init__.py:{source[: source.index(line)].count(chr(10)) + 1}"
        for name, line in lines.items()
    }
    finished = gradgauge("compare", "HEAD", "--budget=600", cwd=project)
    markdown = (project / "reports/compare/comparison.md").read_text()
    for sentence in (
        f"`inner` takes 500 µs more in the same 1 call, at {place['inner']}, and explains 100%",
        f"`aten.clone` went from 2 to 4 calls, at {place['copies']} in `copies`, and explains 100%",
        f".ones` went from 0 to 1 calls, at {place['array']} in `array`, and explains 100%",
    ):
        assert sentence in finished.out
    assert "<code>aten.clone</code> went from 2 to 4 calls" in markdown
    assert changes(project)["suite.time_loop"].time.ratio == pytest.approx(1.05)


SLOW_CASES = """
third = FunctionRoutine(
    name="third", oracle=lambda x: x / 3, bound=Bound(relative=1e-3),
    variants=[Variant("ours", "thirds:third", role="subject")],
    workloads=[Workload(f"n{n}", lambda _, n=n: {"x": torch.ones(n)}) for n in (9, 999)],
    hard=[Workload("hard", lambda _: {"x": torch.ones(5)})],
)
"""


def test_a_first_workload_that_cannot_run_here_does_not_hide_the_further_cases(gradgauge, tmp_path):
    project = project_with(tmp_path)
    absent = "\ndef absent(_):\n    raise Unavailable('no model')\n"
    suite = SLOW_CASES.replace('lambda _, n=n: {"x": torch.ones(n)}', "absent if n == 9 else ones")
    file = project / "suite/toy.py"
    file.write_text(f"{file.read_text()}{absent}ones = lambda _: {{'x': torch.ones(7)}}\n{suite}")
    write(project, third=RIGHT)
    commit_all(project, "Before")
    write(project, third=f"x if len(x) == 5 else {RIGHT}")
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 1


def test_only_a_subject_that_has_regressed_is_spared_its_slow_checks(gradgauge, tmp_path):
    project = project_with(tmp_path)
    (project / "suite/toy.py").write_text((project / "suite/toy.py").read_text() + SLOW_CASES)
    write(project, FAKE_CLOCK, third=f"taking(0.01, {RIGHT})")
    commit_all(project, "Before")

    def outcome(body, *flags):
        write(project, FAKE_CLOCK, third=f"taking(0.01, {body})")
        status = gradgauge("compare", "HEAD", *flags, cwd=project).status
        found = read_comparison(project / "reports/compare/comparison.json").changes
        return status, {c.head.setting.workload: c for c in found}

    status, found = outcome(f"time.sleep(600) if len(x) > 9 else {LARGER}", "--budget=1")
    assert (status, found["n999"].doubt) == (1, OUT_OF_TIME)
    assert found["n9"].time.pairs == 3
    for flags in (UNTIMED, ["--budget=1"]):
        early = LARGER if flags is UNTIMED else RIGHT
        status, found = outcome(f"x if len(x) > 9 else {early}", *flags)
        assert (status, found["n999"].head.status) == (1, "failed")
