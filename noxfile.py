"""Every job of the project. `nox --list` shows them."""

import json
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

# The versions that everything is measured with stand in asv's configuration, and only there.
_REQUIREMENTS = json.loads(Path("asv.conf.json").read_text())["matrix"]["req"]
PINS = [f"{name}=={version}" for name, version in _REQUIREMENTS.items() if version]


def install(session: nox.Session, extras: str) -> None:
    session.install(*PINS, "--editable", f".[{extras}]")


@nox.session
def run(session: nox.Session) -> None:
    """Measure every routine, on real inputs too. Arguments after -- go to `gradgauge run`."""
    install(session, "real")
    session.run("gradgauge", "run", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after -- go to pytest."""
    install(session, "test")
    session.run("pytest", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install(session, "test,lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def faults(session: nox.Session) -> None:
    """Check that `verify` catches every planted fault. Words after -- choose among them."""
    install(session, "test")
    session.run("python", "-m", "studies.planted_faults", *session.posargs)


@nox.session
def seeds(session: nox.Session) -> None:
    """Check that `verify` passes the real subjects on 20 seeds."""
    install(session, "test")
    each = [f"--seed={seed}" for seed in range(20)]
    session.run("gradgauge", "verify", "--variant=fused", "--variant=portable", *each)


@nox.session
def papers(session: nox.Session) -> None:
    """Try the papers' claims at small scale, and draw the plots of docs/papers.md."""
    install(session, "studies")
    session.run("python", "-m", "studies.papers", "docs/figures")
