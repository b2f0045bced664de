import sys

import pytest
from toy_project import RIGHT, project_with, write

from support import commit_all


@pytest.fixture(autouse=True)
def _fresh_module():
    """Commands run in this process, and every test's project calls its module `mine`."""
    sys.modules.pop("mine", None)


@pytest.fixture
def simple(tmp_path):
    project = project_with(tmp_path / "project", "third")
    write(project, third=RIGHT)
    commit_all(project, "Right")
    return project
