"""`gradgauge record` and `gradgauge diff`, from two scripts to the report."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from studies.diff.pairs import record

import gradgauge as library
from gradgauge.results import diffs
from support import FIXTURES, ROOT, needs_the_stand_in, run_module

SCRIPT = ROOT / "studies/diff/changes.py"


def test_two_scripts_to_the_report(gradgauge, tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "environment-secret")
    record(Path("a"), "text", 0, "")
    flags = "--out=b <i>", "--stop", "--steps=2"
    script = SCRIPT, "text", 0, "early_schedule", "--key=command-secret"
    done = gradgauge("record", *flags, *script, cwd=tmp_path)
    assert (done.status, "Steps 1 to 2 are recorded" in done.out) == (0, True), done.err
    assert "Every trainable parameter gets a gradient and moves" in done.out
    (file,) = Path("b <i>").iterdir()
    assert "secret" not in file.read_text()
    assert sys.platform == "win32" or file.stat().st_mode & 0o077 == 0
    done = gradgauge("diff", "a", "b <i>", "--out", "report", cwd=tmp_path)
    assert (done.status, "one step ahead" in done.out) == (1, True)
    page = Path("report/index.html").read_text()
    assert ("the first parting" in page, "<i> against" in page) == (True, False)
    assert page.count('class="plot"') == 3
    assert gradgauge("diff", "a", "a/recording.json", cwd=tmp_path).status == 0


@needs_the_stand_in
def test_a_run_on_a_card_has_its_twin_and_its_dropout_on_the_host(gradgauge, tmp_path):
    record(Path("a"), "text", 0, "")
    flags = "--out=b", "--device=npu-standin", SCRIPT, "text", 0, "on_npu", "accumulated"
    assert gradgauge("record", *flags, cwd=tmp_path).status == 0
    found = library.diff("a", "b")
    assert (found.passed, found.notes) == (True, []), found
    assert "npu-standin" in Path("b/recording.json").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Gloo")
def test_two_ranks_against_one_process(tmp_path):
    record(Path("a"), "text", 0, "")
    launch = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"
    command = sys.executable, "-m", "gradgauge", "record", "--out=b", SCRIPT, "text", 0
    done = run_module("torch.distributed.run", *launch, *command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = library.diff("a", "b")
    assert (found.passed, found.notes) == (True, []), found
    assert max(place.distance for place in found.places if place.kind == "applied") < 1e-11
    shutil.rmtree("b/rank1")
    with pytest.raises(library.UsageError, match=r"no recording in b.rank1"):
        library.diff("a", "b")


def test_a_script_that_breaks_leaves_no_recording_that_could_pass_for_its_own(gradgauge, tmp_path):
    record(Path("a"), "text", 0, "")
    earlier = Path("a/recording.json").read_bytes()
    Path("train.py").write_text(
        "import torch\nx = torch.ones(2, requires_grad=True)\n"
        "x.sum().backward()\ntorch.optim.SGD([x]).step()\n1 / 0"
    )
    done = gradgauge("record", "--out=a", "train.py", cwd=tmp_path)
    assert (done.status, "exit status 1" in done.err) == (2, True)
    done = gradgauge("diff", "a", "a", cwd=tmp_path)
    assert (done.status, "was interrupted" in done.err) == (2, True)
    assert Path("a/recording.json").read_bytes() == earlier


def test_a_block_without_a_step():
    with library.record("a") as recording:
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    assert "nothing was recorded" in recording.doubt


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:5000], "is cut short"),
        (lambda text: (FIXTURES / "results-v1.json").read_text(), "is not a gradgauge recording"),
        (lambda text: text.replace('"format_version":1', '"format_version":9'), "Upgrade"),
        (lambda text: text.replace('"rows":', '"rows":"x","portions":', 1), "is damaged"),
        (lambda text: text.replace('"values":"', '"values":"AAAA', 1), "is damaged"),
        (lambda text: text.replace('"kind":"loss"', '"kind":"gain"'), "is damaged"),
    ],
)
def test_a_foreign_or_damaged_file(gradgauge, tmp_path, change, words):
    stored = FIXTURES / "recording-v1.json"
    Path("other.json").write_text(change(stored.read_text()))
    done = gradgauge("diff", stored, "other.json", cwd=tmp_path)
    assert (done.status, words in done.err) == (2, True), done.err


def test_other_files_are_never_replaced(gradgauge, tmp_path):
    stored = FIXTURES / "recording-v1.json"
    for name, command in (
        ("recording.json", ("record", "--out=.", SCRIPT)),
        ("index.html", ("diff", stored, stored, "--out=.")),
    ):
        Path(name).write_text("mine")
        done = gradgauge(*command, cwd=tmp_path)
        assert (done.status, "will not replace" in done.err) == (2, True)
        assert Path(name).read_text() == "mine"


def stored_training(rate):
    """The training of the fixtures. Its numbers are no random draws, which torch may change."""
    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Dropout(), torch.nn.Linear(9, 2))
    for number, x in enumerate(model.parameters()):
        x.data = (torch.arange(x.numel()) * (number + 3) % 7 - 3).view_as(x) / 8
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    model(torch.arange(36).view(4, 9) % 5 / 4).square().mean().backward()
    optimizer.step()


def test_the_first_version_of_each_format_is_still_understood():
    for rate, status in ((0.1, 0), (0.2, 1)):
        with library.record("b", steps=1):
            stored_training(rate)
        assert library.diff(FIXTURES / "recording-v1.json", "b").status == status
    file = FIXTURES / "diff-v1.json"
    stored = diffs.decoded(file, json.loads(file.read_text()))
    assert (stored.first.stage, json.loads(stored.to_json())) == (
        "rate",
        json.loads(file.read_text()),
    )
