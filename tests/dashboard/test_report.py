import csv
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from stored_results import case, write_asv, write_comparison, write_ours
from studies import change_points

from gradgauge import Check
from gradgauge.reports.dashboard import snapshot_charts
from gradgauge.reports.dashboard.plots import Canvas
from gradgauge.reports.dashboard.revisions import commit_pages
from gradgauge.reports.dashboard.site import single_file
from gradgauge.reports.dashboard.steps import noisy_steps
from gradgauge.reports.device_comparison import compare_devices
from gradgauge.reports.ratios import Ratio
from gradgauge.results.loading import collect
from gradgauge.results.store import Run
from gradgauge.results.tables import Tables
from support import ROOT, commit_all

HOSTILE = "=é漢<script>$x^$*[a](b)|"


def summary(gradgauge, folder, *paths):
    finished = gradgauge("report", *paths, "--out", "site", cwd=folder)
    assert finished.status == 0, finished.err
    return (folder / "site/summary.md").read_text()


def test_it_says_what_broke_at_which_commit_in_gits_order(gradgauge, tmp_path):
    commits = [commit_all(tmp_path, f"Change {n}") for n in range(10)]
    for n, commit in enumerate(commits):
        results = [
            case((1 + 0.01 * (n % 3)) * (1.5 if n >= 5 else 1), memory=1e6 if n < 3 else 5e6),
            case(1, "mended", memory=5e6 if n < 2 else 1e6),
            case(1, "undone", error=1e-3 if n == 4 else 1e-7),
            case(1, "broken", **({"status": "failed", "reason": "wrong"} if n >= 7 else {})),
            case(4, variant="torch"),
        ]
        write_ours(tmp_path / f"runs/{n}", results, commit, day=20 - n)  # Measured newest first.
    text = summary(gradgauge, tmp_path, "runs")
    assert "1 failed check, 2 regressions, 1 improvement." in text
    assert f"broken w, float32, ours, since {commits[7][:8]}: wrong" in text
    assert text.index("**+400%**") < text.index("**+50%**") < text.index("**-80%**")
    assert f"at {commits[5][:8]} Change 5" in text
    assert f"gradgauge compare {commits[4][:12]} {commits[5][:12]} --routine=toy" in text
    assert "toy w, float32, ours on box: 2.67x (2.61x to 2.72x) of torch" in text


@pytest.mark.parametrize("differs", ["machine", "torch", "version"])
def test_unlike_series_are_never_joined(gradgauge, tmp_path, differs):
    for n in range(8):
        other = {differs: "other"} if n >= 4 else {}
        results = [case(10.0 if other else 1.0, version=other.pop("version", "1"))]
        write_ours(tmp_path / f"runs/{n}", results, f"{n}" * 40, n + 1, **other)
    assert "No failed checks, no regressions, no improvements." in summary(
        gradgauge, tmp_path, "runs"
    )


def test_names_stay_text_everywhere(gradgauge, tmp_path):
    for n in range(2):
        commit = commit_all(tmp_path, HOSTILE)
        named = dict.fromkeys(("routine", "variant", "workload", "reason"), HOSTILE)
        results = [case(1 + n, memory=1e6 + 1e6 * n, status="failed", **named)]
        write_ours(tmp_path / f"runs/{n}", results, commit, n + 1, machine=HOSTILE)
    text = summary(gradgauge, tmp_path, "runs")
    assert "é漢" in text
    assert not any(markup in text for markup in ("<script", "$", "[a]", "|"))
    assert not any("<script>$" in page.read_text() for page in tmp_path.glob("site/*.html"))
    assert all(ElementTree.parse(file) for file in tmp_path.glob("site/charts/*.svg"))
    assert any("=é漢&lt;script&gt;" in page.read_text() for page in tmp_path.glob("site/*.html"))
    cells = {
        cell
        for file in tmp_path.glob("site/charts/*.csv")
        for row in csv.reader(file.open())
        for cell in row
    }
    assert f"'{HOSTILE}" in cells
    assert HOSTILE not in cells


def test_only_our_own_files_are_ever_replaced(gradgauge, tmp_path):
    write_ours(tmp_path / "first", [case(1, "first")])
    write_ours(tmp_path / "second", [case(1, "second")])
    before = (tmp_path / "first/results.json").read_bytes()
    refused = gradgauge("report", "first", "--out", "first", cwd=tmp_path)
    assert (refused.status, "no earlier report" in refused.err) == (2, True)
    summary(gradgauge, tmp_path, "first")
    (tmp_path / "site/notes.md").write_text("mine")
    summary(gradgauge, tmp_path, "second")
    assert not list(tmp_path.glob("site/**/first*"))
    assert (tmp_path / "site/notes.md").read_text() == "mine"
    assert (tmp_path / "first/results.json").read_bytes() == before


def test_a_bad_file_is_named_on_the_page_of_the_rest(gradgauge, tmp_path):
    for n, value in enumerate([1.0, None, math.nan, 0, math.inf]):
        write_asv(tmp_path / "results", f"{n}" * 40, {"io.time_read": [[value]]})
    (tmp_path / "results/benchmarks.json").write_text('{"io.time_')
    (tmp_path / "html").mkdir()
    (tmp_path / "html/asv.js").touch()
    finished = gradgauge("report", "results", "--out", "site", cwd=tmp_path)
    assert (finished.status, "benchmarks.json is not JSON" in finished.err) == (2, True)
    page = (tmp_path / "site/index.html").read_text()
    assert all(
        part in page for part in ("Left out:", "1 failed check", 'href="../html/index.html"')
    )


def test_steps_are_found_and_noise_is_left_alone():
    false_alarms, _, fifth, half = change_points.rates(60, 0.03, histories=100)
    assert false_alarms <= 0.03
    assert min(fifth, half) >= 0.95
    assert not noisy_steps([1, 1, 1, 3, 1, 1, 1])
    assert [step.first for step in noisy_steps([1, 1, 1, 1, 2])] == [4]


def test_two_sides_get_a_ratio_a_crossover_and_a_grade(tmp_path):
    for device, times, error in (("cpu", (1, 100, 1000), 1e-7), ("npu", (10, 10, 20), 1.1e-4)):
        variant, machine = "fused" if device == "cpu" else "portable", f"{device}-box"
        results = [
            case(
                time,
                variant=variant,
                workload=f"n{n}",
                device=device,
                elements=n,
                error=error,
                checksum=device * (n > 1e6),
            )
            for time, n in zip(times, (10**4, 10**6, 10**7), strict=True)
        ]
        write_ours(tmp_path / device, results, machine=machine)
    found, *_ = collect([tmp_path])
    (pairing,) = compare_devices(found)
    assert pairing.rows.speed.tolist() == [0.1, 10, 50]
    assert pairing.rows.grade.tolist() == ["L0", "L0", "inputs differ"]
    assert pairing.crossovers[0].verdict == "npu on npu-box overtakes at about 100,000 elements"
    assert pairing.origin == "run on cpu-box and npu-box"


def test_a_drift_within_one_decade_has_labels_and_one_of_zero_draws():
    def chart(*drifts):
        result = case(1)
        result.checks = [Check("drift", 0.1, curve=list(zip((1, 2000), drifts, strict=True)))]
        run = Run({}, [result], complete=True, command="verify")
        return single_file(run, Tables.of_run(run), Path(), "")

    assert chart(3e-8, 5e-8).count("e-08</text>") >= 2
    assert "distance travelled" in chart(0.0, 0.0)


def test_sides_with_no_figure_in_common_are_not_paired(tmp_path):
    counted = case(None, device="npu-standin")
    counted.record("operations", 5)
    found, *_ = collect([write_ours(tmp_path / "run", [case(1), counted])])
    assert set(found.metrics.device) == {"cpu", "npu-standin"}
    assert compare_devices(found) == []


@pytest.mark.parametrize(("levels", "culprit"), [((2, 1, 2), 2), ((1, 2, 1, 2), 3)])
def test_a_rise_that_stands_is_a_regression_whatever_came_before(
    gradgauge, tmp_path, levels, culprit
):
    for n, level in enumerate(levels):
        write_ours(tmp_path / f"runs/{n}", [case(1, memory=1e6 * level)], f"{n}" * 40, n + 1)
    text = summary(gradgauge, tmp_path, "runs")
    assert "1 regression, no improvements" in text
    assert f"at {str(culprit) * 8}" in text


def test_no_run_hides_another_runs_failure(gradgauge, tmp_path):
    write_ours(tmp_path / "runs", [case(1, "first", status="failed")], "unknown", 1)
    write_ours(tmp_path / "runs/later", [case(1, "second", status="failed")], "unknown", 2)
    write_ours(tmp_path / "runs/other", [case(1, "second")], "unknown", 3, torch="other")
    assert "2 failed checks" in summary(gradgauge, tmp_path, "runs")


def test_a_commit_that_was_compared_with_nothing_is_not_vouched_for(gradgauge, tmp_path):
    for n in range(3):
        write_ours(
            tmp_path / f"runs/{n}", [case(1)], f"{n}" * 40, n + 1, "new" if n == 2 else "box"
        )
    text = summary(gradgauge, tmp_path, "runs")
    assert "No failed checks. 22222222 was compared with nothing." in text
    assert "run on box, at 11111111: 3 series compared with earlier commits." in text


def test_a_noisy_run_gives_no_figure_and_does_not_replace_a_steady_one(gradgauge, tmp_path):
    noisy = [case(1, noise=40), case(17.7, variant="torch", noise=40)]
    write_ours(tmp_path / "noisy", noisy, day=2)
    assert "too noisy" in (alone := summary(gradgauge, tmp_path, "noisy"))
    assert "17.7x" not in alone
    write_ours(tmp_path / "steady", [case(1), case(3, variant="torch")], day=1)
    assert ": 3.00x" in summary(gradgauge, tmp_path, "steady", "noisy")
    assert "2 noisy cases of a repeated run" in (tmp_path / "site/index.html").read_text()


def test_the_gates_ratios_stand_at_their_commits(gradgauge, tmp_path):
    commits = [commit_all(tmp_path, f"Change {n}") for n in range(4)]
    for n, (ratio, verdict) in enumerate([(1.0, "same"), (1.08, "slower"), (1.01, "same")]):
        write_comparison(tmp_path / f"gate/{n}", *commits[n : n + 2], ratio, verdict)
    text = summary(gradgauge, tmp_path, "gate")
    assert "1 regression" in text
    assert f"1.08x its base's time (1.06x to 1.10x), by the gate at {commits[2][:8]}" in text
    (data,) = tmp_path.glob("site/charts/toy-w-float32-ours-time-to-base-*.csv")
    assert [row["commit"] for row in csv.DictReader(data.open())] == commits[1:]


def test_steps_are_sought_in_the_relative_time_where_there_is_one(gradgauge, tmp_path):
    parameters = [["'ours'"], ["'float32'"], ["'cpu'"], ["'1'"]]
    for n in range(20):
        results = {  # The machine slows down at commit 6, and the subject at commit 12.
            "toy.w.track_time": [[(2 if n >= 6 else 1) * (1.1 if n >= 12 else 1)], parameters],
            "toy.w.track_relative_time": [[0.55 if n >= 12 else 0.5], [*parameters, ["'torch'"]]],
        }
        write_asv(tmp_path / "asv", f"{n:02}" * 20, results)
    text = summary(gradgauge, tmp_path, "asv")
    assert "1 regression" in text
    assert "time over torch's 0.5 → 0.55 at 12121212" in text


@pytest.mark.parametrize(
    ("remote", "pages"),
    [
        ("git@example.org:team/code.git", "https://example.org/team/code/commit/"),
        ("ssh://git@example.org:22/team/code", "https://example.org/team/code/commit/"),
        ("https://me:token@example.org/team/code.git/", "https://example.org/team/code/commit/"),
        ("../code.git", ""),
        ("C:/code", ""),
        ("javascript:alert(1)", ""),
    ],
)
def test_a_remote_gives_web_addresses_and_no_secret(remote, pages):
    assert commit_pages(remote) == pages


def test_a_ratio_comes_from_the_rounds(gradgauge, tmp_path):
    load = [1, 4, 2, 1, 3, 5, 1, 2, 4]  # It slows both variants of a round alike.
    results = [
        case(2 * time, variant=name, noise=1.5, samples=[time * each for each in load])
        for name, time in (("ours", 1.0), ("torch", 1.2))
    ]
    write_ours(tmp_path / "run", results)
    assert ": 1.20x (1.20x to 1.20x) of torch" in summary(gradgauge, tmp_path, "run")


@pytest.mark.parametrize(
    ("ratio", "text"),
    [((30, 18, 67), "≥ 18.0x"), ((0.2, 0.1, 0.5), "≤ 0.50x"), ((1, 0.5, 2), "too noisy")],
)
def test_a_clear_lead_is_never_too_noisy(ratio, text):
    assert str(Ratio(*ratio)) == text


def test_each_regression_of_a_case_has_its_words_its_chart_and_its_cause(gradgauge, tmp_path):
    commits = [commit_all(tmp_path, f"Change {n}") for n in range(2)]
    regressions = [
        {"metric": "peak_memory", "base": 1000, "head": 60_000},
        {"metric": "time", "base": 1.0, "head": 1.13},
    ]
    cause = {"name": "aten::clone", "base_calls": 0, "head_calls": 2, "place": "mine.py:7"}
    causes = {"peak_memory": [cause], "time": [cause | {"name": "aten::mm"}]}
    write_comparison(
        tmp_path / "gate", *commits, 1.13, "slower", regressions=regressions, causes=causes
    )
    assert "2 regressions" in summary(gradgauge, tmp_path, "gate")
    memory, time = (tmp_path / "site/index.html").read_text().split('data-counts="regressed"')[1:]
    assert all(
        x in memory for x in ("60x more", "1 kB → 60 kB", "peak-memory-to-base", "aten::clone")
    )
    assert all(x in time for x in ("+13%", "time-to-base", "aten::mm", "at mine.py:7"))


def test_the_scaling_line_takes_one_workload_of_a_size(tmp_path):
    sizes = {"small": (10, 1.0), "small_anew": (10, 5.0), "large": (1000, 2.0)}
    results = [case(time, workload=name, elements=n) for name, (n, time) in sizes.items()]
    cases, canvas = collect([write_ours(tmp_path / "run", results)])[0].cases, Canvas()
    plot = snapshot_charts.scaling(canvas, cases.assign(revision=0), {"ours": "red"})
    assert [list(x.get_ydata()) for x in canvas.axes.lines if x.get_linestyle() == "-"] == [[1, 2]]
    assert plot.marks == {"●": "small, large", "■": "small_anew"}


@pytest.mark.parametrize("alone", [True, False])
def test_a_diff_of_runs_has_its_page(gradgauge, tmp_path, alone):
    (tmp_path / "all").mkdir() if alone else write_ours(tmp_path / "all", [case(1)])
    shutil.copy(ROOT / "tests/fixtures/diff-v1.json", tmp_path / "all/diff.json")
    shutil.copy(ROOT / "tests/fixtures/recording-v1.json", tmp_path / "all/recording.json")
    assert "### Training runs" in summary(gradgauge, tmp_path, "all")
    (page,) = tmp_path.glob("site/diff-*.html")
    assert "The difference along step" in page.read_text()
    assert page.name in (tmp_path / "site/index.html").read_text()
