"""A step of asv's `install_command` that lets its environment reach an Ascend card.

torch-npu must match the host's CANN, and needs a CPU build of torch that pip may not find. So both
are borrowed from the environment that asv was started from, if that has them.
"""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from gradgauge.core.processes import ask_python

_NAME = "gradgauge-borrowed"
_FIND = """
import json
from importlib.metadata import PackageNotFoundError, distribution
try:
    found = [distribution(name) for name in ("torch", "torch-npu")]
    tops = {str(d.locate_file(f.parts[0])) for d in found for f in d.files if f.parts[0] != ".."}
    print(json.dumps([found[0].version, sorted(tops)]))
except PackageNotFoundError:
    print("null")
"""


def borrow(python: str, site: Path) -> str:
    """Put that interpreter's torch and torch-npu ahead of those in `site`, and return a message."""
    links, path_file = site / _NAME, site / f"{_NAME}.pth"
    path_file.unlink(missing_ok=True)
    shutil.rmtree(links, ignore_errors=True)
    if (found := ask_python(python, _FIND)) is None:
        return "There is no torch-npu to borrow."
    version, tops = found[0].partition("+")[0], list(map(Path, found[1]))
    # asv names its series after the version that it installed, which must stay true.
    for own in metadata.distributions(name="torch", path=[str(site)]):
        if own.version.partition("+")[0] != version:
            return f"torch-npu is not borrowed, since asv.conf.json does not pin torch {version}."
    links.mkdir()
    for top in {top.name: top for top in tops}.values():
        (links / top.name).symlink_to(top)
    # After its own packages come the host's, for whatever torch-npu and CANN import.
    lines = [f"import sys; sys.path.insert(0, {str(links)!r})", *{str(top.parent) for top in tops}]
    path_file.write_text("\n".join(lines), "utf-8")
    return f"Borrowed torch {version} and torch-npu from {python}."


def _parents_interpreter() -> str | None:
    """Return asv's interpreter. /proc's `exe` would follow the link out of its environment."""
    if sys.platform != "linux":
        return None
    parent = Path("/proc", str(os.getppid()))
    program = os.fsdecode((parent / "cmdline").read_bytes().partition(b"\0")[0])
    variables = os.fsdecode((parent / "environ").read_bytes()).split("\0")
    search = next((each[5:] for each in variables if each.startswith("PATH=")), None)
    if os.sep in program:
        return str((parent / "cwd").resolve() / program)
    return shutil.which(program, path=search)


if __name__ == "__main__" and (interpreter := _parents_interpreter()):
    print(borrow(interpreter, Path(sysconfig.get_path("purelib"))))
