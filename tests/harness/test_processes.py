"""The one module that starts and ends processes."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from gradgauge.core import processes
from support import ROOT

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


def test_no_other_module_starts_a_process():
    starting = r"import subprocess|from subprocess|\.Process\(target|start_processes|os\.system"
    files = (ROOT / "src/gradgauge").rglob("*.py")
    assert [f.name for f in files if re.search(starting, f.read_text())] == ["processes.py"]


def test_a_tool_gets_its_input_and_gives_both_streams():
    source = "import sys; print(input().upper()); sys.exit('no')"
    assert processes.run([sys.executable, "-c", source], "abc") == (1, "ABC\n", "no\n")


def test_an_interpreter_answers_despite_chatter_and_the_users_files(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    source = "import json; print('hello'); print(json.dumps([1]))"
    assert processes.ask_python(sys.executable, source) == [1]


@pytest.mark.parametrize("known_by", ["mark", "id"])
def test_a_janitor_ends_its_own_children_and_no_others(known_by):
    stranger = processes.Child(SLEEPER, {})
    try:
        with processes.Janitor() as janitor:
            child = processes.Child(SLEEPER, janitor.mark if known_by == "mark" else {})
            if known_by == "id":
                janitor.watch(child.pid)
        assert child.wait(60) == -signal.SIGKILL
        assert (stranger.has_ended(0), Path(janitor.folder).exists()) == (False, False)
    finally:
        stranger.end()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_first_fork_that_fails_ends_the_others():
    assert processes.run_forks(lambda rank: None, 2) == 0
    assert processes.run_forks(lambda rank: os._exit(3) if rank else time.sleep(6000), 2) == 3
