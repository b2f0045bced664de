"""A whole library in one command, lists of routines, and known failures."""

import shlex

import pytest

import gradgauge as package
from gradgauge.declarations.project import find_project
from gradgauge.declarations.suite import load_suite
from support import commit_all, make_project

LIBRARY = """
import torch
from torch.optim import Adam

class Right(torch.optim.SGD):
    pass

class Scribbles(torch.optim.SGD):
    def step(self):
        super().step()
        self.zero_grad(set_to_none=False)

class Demanding(torch.optim.SGD):
    def __init__(self, params, epochs):
        super().__init__(params)

class _Private(Right):
    pass
"""
VERIFY = ["verify", "--optimizer=lib:*", "--workload=ordinary,sparse", "--jobs=1"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lib.py").write_text(LIBRARY)
    return tmp_path


def verdicts(text):
    rows = (line.split() for line in text.splitlines())
    return {
        row[0]: row[1]
        for row in rows
        if row[2:] and "/" in row[2] and row[1] in ("ok", "failed", "known", "refused")
    }


def test_one_table_and_then_a_green_run(gradgauge, folder):
    first = gradgauge(*VERIFY, cwd=folder)
    assert first.status == 1
    assert verdicts(first.out) == {"Right": "ok", "Scribbles": "failed", "Demanding": "refused"}
    page = (folder / "reports/verify/index.html").read_text()
    assert "--option epochs=VALUE" in page

    entries = (folder / "reports/verify/known_failures.toml").read_text()
    (folder / "pyproject.toml").write_text(entries)
    second = gradgauge(*VERIFY, cwd=folder)
    assert (second.status, verdicts(second.out)["Scribbles"]) == (0, "known")
    assert "now passes" not in second.out
    assert gradgauge(*VERIFY, "--workload=ties", cwd=folder).status == 1

    (folder / "lib.py").write_text(LIBRARY.replace("self.zero_grad(set_to_none=False)", "pass"))
    third = gradgauge(*VERIFY, "--option=epochs=3", cwd=folder)
    assert (third.status, third.out.count("now passes")) == (0, 2)
    assert set(verdicts(third.out).values()) == {"ok"}


def test_a_known_failure_excuses_no_other_check(gradgauge, folder):
    (folder / "pyproject.toml").write_text(
        '[[tool.gradgauge.known_failures]]\nroutine = "scribbles"\ncheck = "gradients"\n'
        'dtype = "fp32"\nreason = "It reuses them."\n'
    )
    flags = ["verify", "--optimizer=lib:Scribbles", "--workload=ordinary"]
    known = gradgauge(*flags, cwd=folder)
    assert (known.status, "It reuses them." in known.out) == (0, True)
    assert package.load(folder / "reports/verify").known.iloc[0] == "It reuses them."
    wrong = gradgauge(*flags, "--against=torch.optim:Adam", cwd=folder)
    assert (wrong.status, "at step 1, weights" in wrong.out) == (1, True)


def test_namesakes_and_replay(gradgauge, folder):
    (folder / "other.py").write_text("import torch\nclass Right(torch.optim.Adam): pass")
    finished = gradgauge(*VERIFY, "--against=other:*", "--routine=Right", cwd=folder)
    assert finished.status == 1
    replay = finished.out.partition("replay: ")[2].splitlines()[0]
    assert gradgauge(*shlex.split(replay)[1:], cwd=folder).status == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer lib:Z*", "lib has no optimizer of its own"),
        ("--optimizer absent:*", "cannot import absent"),
        ("--optimizer lib:* --option epoch=3", "Did you mean 'epochs'?"),
        ("--optimizer lib:Right --against lib:*", "MODULE:NAME"),
        ("--optimizer lib:Right --tolerance 0", "between 0 and 1"),
    ],
)
def test_bad_flags(gradgauge, folder, flags, message):
    finished = gradgauge("verify", *flags.split(), cwd=folder)
    assert (finished.status, message in " ".join(finished.err.split())) == (2, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tool.gradgauge.known_failures]\nroutine = "a"', "double brackets"),
        ('[[tool.gradgauge.known_failures]]\nroutine = "a"', "a routine and a reason"),
        ('[[tool.gradgauge.known_failures]]\nroutines = "a"', "Did you mean 'routine'"),
        ("[[tool.gradgauge.known_failures]]\nroutine = 1", "a name or a list"),
    ],
)
def test_bad_entries(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(package.UsageError, match=message):
        find_project(tmp_path)


def test_a_suite_may_hold_a_list_and_loading_it_runs_no_optimizer(tmp_path):
    make_project(
        tmp_path,
        """
        from gradgauge import optimizer_routine

        def explodes(params):
            raise KeyboardInterrupt

        routines = [optimizer_routine(each) for each in (explodes, "absent:Thing")]
        """,
    )
    assert list(load_suite(tmp_path / "suite").routines) == ["explodes", "Thing"]


def test_init_declares_the_optimizers_that_it_finds(gradgauge, folder):
    commit_all(folder, "Start")
    assert gradgauge("init", "--from=https://example.invalid/g.whl", cwd=folder).status == 0
    names = set(load_suite(folder / "benchmarks").routines)
    assert names == {"softplus", "Right", "Scribbles", "Demanding"}
    assert gradgauge("verify", "--routine=Right", "--workload=ordinary", cwd=folder).status == 0
