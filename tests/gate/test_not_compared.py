"""What the gate cannot compare is no pass, and most of it can be compared."""

import pytest
from toy_project import LARGER, RIGHT, SUITE, UNTIMED, project_with, regressions, write

from support import commit_all, git

FUNCTION = "import torch\ndef third(x):\n    return {}\n"


@pytest.fixture
def compare(gradgauge):
    return lambda project, *flags: gradgauge("compare", "HEAD", *UNTIMED, *flags, cwd=project)


def declare(project, *names, preamble="", **replacements):
    text = preamble + SUITE.replace("NAMES", repr(names))
    for old, new in replacements.items():
        text = text.replace(old, new)
    (project / "suite/toy.py").write_text(text)


def finds_a_regression_in(file, project, compare):
    file.write_text(FUNCTION.format(RIGHT))
    unchanged = compare(project)
    assert unchanged.status == 0, unchanged.err
    assert regressions(project / "reports/compare") == {"third": ""}
    file.write_text(FUNCTION.format(LARGER))
    assert compare(project).status == 1
    return regressions(project / "reports/compare") == {"third": ["peak_memory"]}


def test_a_suite_that_imports_a_new_subject_still_compares_the_old(compare, simple):
    declare(simple, "third", "later", preamble="from thirds import later\n")
    write(simple, third=LARGER, later=RIGHT)
    assert compare(simple).status == 1
    assert regressions(simple / "reports/compare") == {"third": ["peak_memory"], "later": "new"}
    write(simple, third=RIGHT, later=RIGHT)
    assert compare(simple).status == 0

    declare(simple, "third", "later", preamble="from thirds import later\n", **{"99": "98"})
    finished = compare(simple)
    assert (finished.status, "their workloads differ" in finished.err) == (2, True)


def test_a_base_without_any_suite_that_loads_gives_no_verdict(compare, tmp_path):
    project = project_with(tmp_path, "third")
    (project / "suite/toy.py").unlink()
    write(project, third=RIGHT)
    commit_all(project, "No suite yet")
    declare(project, "third", preamble="from thirds import later\n")
    write(project, third=LARGER, later=RIGHT)
    finished = compare(project)
    assert (finished.status, "No regression" in finished.out) == (2, False)
    assert "at the base the declarations do not load" in finished.err


def test_a_renamed_function_is_compared_with_its_old_self(gradgauge, simple):
    declare(simple, "third", **{"thirds:{name}": "thirds:renamed"})
    write(simple, renamed=LARGER)
    assert gradgauge("compare", "HEAD", "--budget=1", cwd=simple).status == 1
    assert "peak_memory" in regressions(simple / "reports/compare")["third"]


def test_a_deleted_subject_is_named(compare, tmp_path):
    project = project_with(tmp_path, "kept", "gone")
    write(project, kept=RIGHT, gone=RIGHT)
    commit_all(project, "Both")
    declare(project, "kept")
    write(project, kept=RIGHT)
    finished = compare(project)
    assert finished.status == 2
    assert "gone small float32" in finished.err
    assert compare(project, "--routine=kept").status == 0
    accepted = compare(project, "--accept=gone")
    assert (accepted.status, "no longer declares it" in accepted.out) == (0, True)


@pytest.mark.parametrize("broken", [{"good": RIGHT}, {"good": RIGHT, "typo": "missing(x)"}])
def test_a_subject_that_runs_on_neither_side(compare, tmp_path, broken):
    project = project_with(tmp_path, "good", "typo")
    write(project, **broken)
    commit_all(project, "Broken")
    finished = compare(project)
    assert (finished.status, "no case of typo" in finished.err) == (2, True)


def test_a_base_that_does_not_import_was_not_fixed(compare, simple):
    write(simple, "import a_dropped_dependency\n", third=RIGHT)
    commit_all(simple, "Needs more")
    write(simple, third=LARGER)
    finished = compare(simple)
    assert (finished.status, "a_dropped_dependency" in finished.err) == (2, True)


def test_a_submodule_comes_at_each_commit(compare, simple, tmp_path):
    (library := tmp_path / "library").mkdir()
    (library / "__init__.py").write_text(FUNCTION.format(RIGHT))
    commit_all(library, "Right")
    local = ("-c", "protocol.file.allow=always")
    git(simple, *local, "submodule", "add", "-q", str(library), "src/thirds/vendored")
    (simple / "src/thirds/__init__.py").write_text("from .vendored import third")
    commit_all(simple, "Vendored")
    assert finds_a_regression_in(simple / "src/thirds/vendored/__init__.py", simple, compare)

    git(tmp_path, "clone", "-q", str(simple), "clone")
    finished = compare(tmp_path / "clone")
    assert (finished.status, "git submodule update --init" in finished.err) == (2, True)


def test_a_generated_file_serves_both_sides(compare, simple):
    (simple / ".gitignore").write_text("_version.py\nreports\n__pycache__\n")
    (simple / "src/thirds/_version.py").write_text("version = 1")
    (simple / "src/thirds/code.py").write_text(FUNCTION.format(RIGHT))
    (simple / "src/thirds/__init__.py").write_text(
        "from . import _version\nfrom .code import third"
    )
    commit_all(simple, "Versioned")
    assert finds_a_regression_in(simple / "src/thirds/code.py", simple, compare)


@pytest.mark.parametrize("link", ["file", "folder", "absolute"])
def test_links_lead_to_each_version(compare, simple, link):
    (shared := simple / "shared").mkdir()
    (shared / "__init__.py").write_text(FUNCTION.format(RIGHT))
    name, target = {
        "file": ("code.py", "../../shared/__init__.py"),
        "folder": ("code", "../../shared"),
        "absolute": ("code", shared),
    }[link]
    (simple / "src/thirds" / name).symlink_to(target)
    (simple / "src/thirds/__init__.py").write_text("from .code import third")
    commit_all(simple, "Linked")
    assert finds_a_regression_in(shared / "__init__.py", simple, compare)


@pytest.mark.parametrize("body", [RIGHT, "thirds.inside(x)"])
def test_code_outside_the_source_is_not_compared_with_itself(compare, tmp_path, monkeypatch, body):
    project = project_with(tmp_path, "inside", "third")
    declare(
        project,
        "inside",
        "third",
        **{"thirds:{name}": "{'extra' if name == 'third' else 'thirds'}:{name}"},
    )
    write(project, inside=RIGHT)
    (project / "extra.py").write_text("import thirds\n" + FUNCTION.format(body))
    commit_all(project, "Before")
    (project / "extra.py").write_text("import thirds\n" + FUNCTION.format(f"({LARGER}, {body})[1]"))
    monkeypatch.syspath_prepend(project)
    finished = compare(project)
    assert (finished.status, "third small" in finished.err) == (2, True)
    assert "Set `source`" in finished.err


def test_a_hook_in_a_linked_worktree(compare, simple, tmp_path, monkeypatch):
    git(simple, "worktree", "add", "-q", str(linked := tmp_path / "linked"))
    own = git(linked, "rev-parse", "--absolute-git-dir")
    monkeypatch.setenv("GIT_DIR", own)
    monkeypatch.setenv("GIT_INDEX_FILE", f"{own}/index")
    assert finds_a_regression_in(linked / "src/thirds/__init__.py", linked, compare)


def test_the_bundled_suite_watches_the_default_back_end(compare, checkout):
    commit_all(checkout, "Right")
    choice = checkout / "impl/gradgauge_impl/_backend.py"
    choice.write_text(choice.read_text().replace('"fused": ("cpu",)', '"fused": ()'))
    finished = compare(checkout, "--routine=neglogp", "--variant=auto", "--dtype=float32")
    assert (finished.status, "auto: peak memory rose" in finished.out) == (1, True)
