import json
import math
import shutil

import pytest
from stored_results import case, write_asv, write_ours, write_pytest_benchmark

import gradgauge
from gradgauge.results import loading
from support import FIXTURES, ROOT

SIZES = [["10", "'big'", "None", "3"]]


def test_any_mix_is_one_table_and_a_result_given_twice_counts_once(tmp_path):
    ours = write_ours(tmp_path / "ours", [case(1.0)])
    write_asv(tmp_path / "asv", "b" * 40, {"io.Read.time_csv": [[2.0], [], "v", [1.9], [math.inf]]})
    write_pytest_benchmark(tmp_path / "pytest.json", 3.0)
    shutil.copytree(ours, tmp_path / "copy")
    times = gradgauge.load(tmp_path, ours, ours / "results.json").query("metric == 'time'")
    assert dict(zip(times.source, times.value, strict=True)) == {
        "run": 1,
        "asv": 2,
        "pytest-benchmark": 3,
    }
    assert len(times) == 3
    assert set(times.unit) == {"s"}
    assert times.query("source == 'asv'").high.isna().all()


def test_null_nan_and_infinity_are_no_figures(tmp_path):
    results = {"io.track_rows": [[0, None, math.nan, math.inf], SIZES], "io.peakmem_all": [None]}
    write_asv(tmp_path, "b" * 40, results)
    index = {"io.track_rows": {"unit": "rows", "param_names": ["n"]}, "version": 2}
    (tmp_path / "benchmarks.json").write_text(json.dumps(index))
    table = gradgauge.load(tmp_path)
    assert table[["workload", "status"]].to_numpy().tolist() == [
        ["track_rows(n=10)", "ok"],
        ["track_rows(n=big)", "error"],
        ["track_rows(n=None)", "unavailable"],
        ["track_rows(n=3)", "failed"],
        ["peakmem_all", "error"],
    ]
    assert table.value.dropna().tolist() == [0]
    assert table.metric.tolist()[-1] == "process_memory"
    assert table.unit.tolist()[0] == "rows"


def test_the_committed_history_opens_with_our_names():
    table = gradgauge.load(ROOT / "reports/history")
    assert table.query("metric == 'time_to_base'").value.count() >= 10
    table = table[table.source == "asv"]
    assert table.commit.nunique() >= 5
    measured = table[table.status == "ok"]
    assert {"time", "relative_time", "peak_memory", "error"} <= set(measured.metric)
    assert {"fused", "portable"} == set(measured.variant)
    series = measured.groupby(["routine", "workload", "dtype", "threads", "variant", "metric"])
    assert set(series.commit.nunique()) == {table.commit.nunique()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "gradgauge-results", "format_ver', "cut short"),
        ('{"name": "left-pad"}', "is not a gradgauge results file"),
        ("[]", "is not a gradgauge results file"),
        ('{"format": "gradgauge-results", "format_version": 2}', "Upgrade gradgauge"),
        ('{"commit_hash": "a", "results": {}, "version": 3}', "Upgrade gradgauge"),
        ('{"commit_hash": "a", "results": {}, "version": 2}', "is damaged"),
        ('{"benchmarks": [1], "machine_info": {}}', "is damaged"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_is_kept(tmp_path, text, cause):
    write_ours(tmp_path / "good", [case(1.0)])
    (tmp_path / "bad.json").write_text(text)
    with pytest.warns(UserWarning, match=rf"bad\.json.*{cause}"):
        assert set(gradgauge.load(tmp_path).routine) == {"toy"}
    with pytest.raises(gradgauge.UsageError, match=cause):
        gradgauge.load(tmp_path / "bad.json")


def test_too_much_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(loading.MOST_BYTES + 1)
    with pytest.raises(gradgauge.UsageError, match="limit of 500 MB"):
        gradgauge.load(tmp_path)


def test_countless_parameter_combinations_are_refused_at_once(tmp_path):
    write_asv(tmp_path, "b" * 40, {"io.time_read": [None, [list(map(str, range(30)))] * 6]})
    with pytest.raises(gradgauge.UsageError, match="729,000,000 combinations"):
        gradgauge.load(tmp_path)


def test_a_stored_comparison_gives_its_paired_ratios():
    table = gradgauge.load(FIXTURES / "comparison-v1.json")
    stored = json.loads((FIXTURES / "comparison-v1.json").read_text())
    assert table.value.tolist() == [each["time"]["ratio"] for each in stored["cases"]]
    assert set(table.baseline) == {stored["base"]["commit"]}
