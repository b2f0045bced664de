import re

import pytest
import yaml

from support import ROOT

WORKFLOWS = {path.name: path.read_text() for path in (ROOT / ".github/workflows").glob("*.yml")}


@pytest.mark.parametrize("name", WORKFLOWS)
def test_every_session_that_a_workflow_calls_exists(name):
    listed = re.findall(r"(?:nox -s |sessions: \[)([\w, ]+)", WORKFLOWS[name])
    called = re.findall(r"\w+", " ".join(listed))
    assert called
    assert set(called) <= set(re.findall(r"def (\w+)\(session", (ROOT / "noxfile.py").read_text()))


def test_a_pull_request_gets_no_write_token_secret_or_own_runner():
    (text,) = (text for text in WORKFLOWS.values() if "pull_request" in text)
    workflow = yaml.safe_load(text)
    assert workflow[True] == "pull_request"  # YAML reads the key `on` as true.
    assert workflow["permissions"] == {"contents": "read"}
    called = yaml.safe_load(WORKFLOWS["tests.yml"])
    assert workflow["jobs"].pop("check") == {"uses": "./.github/workflows/tests.yml"}
    jobs = [*workflow["jobs"].values(), *called["jobs"].values()]
    assert {(job["runs-on"], "permissions" in job) for job in jobs} == {("ubuntu-latest", False)}
    assert "secrets." not in text + WORKFLOWS["tests.yml"]
    assert called[True]["push"] == {"branches": ["main"]}
