"""The manual's examples work, and its links and sessions exist."""

import re
import shlex
import shutil

import pytest
import typer

from gradgauge.cli import app
from gradgauge.declarations.project import find_project
from support import FIXTURES, ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PAGES["CHANGELOG.md"] = ROOT / "CHANGELOG.md"
RUN_IN_FULL = ("own-code.md", "functions.md", "optimizers.md", "adding-a-routine.md")


@pytest.mark.parametrize("name", PAGES)
def test_examples(gradgauge, name, tmp_path, monkeypatch):
    (tmp_path / "reports/latest").mkdir(parents=True)
    shutil.copy(FIXTURES / "results-v1.json", tmp_path / "reports/latest/results.json")
    (tmp_path / "benchmarks").mkdir()
    monkeypatch.chdir(tmp_path)
    namespace, commands = {}, typer.main.get_command(app).commands
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGES[name].read_text(), re.M | re.S):
        if language == "python":
            exec(text, namespace)
            with (tmp_path / "benchmarks/example.py").open("a") as declarations:
                declarations.write(text)
        elif language == "toml":
            header = "" if "suite" in text else '[tool.gradgauge]\nsuite = "benchmarks"\n'
            (tmp_path / "pyproject.toml").write_text(header + text)
            find_project(tmp_path)
        for line in re.findall(r"^gradgauge (.*)", text, re.M) if language == "sh" else ():
            command, *arguments = shlex.split(line, comments=True)
            commands[command].make_context(command, list(arguments))
            if name in RUN_IN_FULL:
                finished = gradgauge(command, *arguments, cwd=tmp_path)
                assert finished.status == 0, finished.out + finished.err


@pytest.mark.parametrize("name", PAGES)
def test_links_and_sessions(name):
    text, sessions = PAGES[name].read_text(), (ROOT / "noxfile.py").read_text()
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        page = PAGES[name].parent / (target or name)
        assert page.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert all(f"def {session}(" in sessions for session in re.findall(r"nox -s (\w+)", text))
