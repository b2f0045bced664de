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
