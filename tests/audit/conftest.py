import warnings
from contextlib import contextmanager

import pytest

from gradgauge.training.auditor import Auditor
from gradgauge.training.settings import Settings


@pytest.fixture(autouse=True)
def _own_cache_and_quiet(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADGAUGE_CACHE", str(tmp_path / "cache"))
    warnings.filterwarnings("ignore", "Warning only once for all operators")


class Found:
    def __init__(self):
        self.runs = []

    @property
    def results(self):
        assert not self.runs[-1].environment["audit"]["problems"]
        return self.runs[-1].results

    @property
    def failures(self):
        return list(dict.fromkeys(r.setting.routine for r in self.results if r.fails_the_run))

    def of(self, routine):
        return [result for result in self.results if result.setting.routine == routine]


@pytest.fixture
def audited(tmp_path):
    """An audit without its report, which takes a second to draw."""

    @contextmanager
    def audit(**settings):
        found = Found()
        with Auditor(Settings(str(tmp_path), **settings), found.runs.append):
            yield found

    return audit
