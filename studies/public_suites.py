"""The gate on public projects' own suites, with a harmless commit and with a planted slowdown.

The slowdown is one needless line in a function that the benchmarks reach. Its size is tuned with
the gate itself, on one benchmark, until that is about 5% slower. Then the whole suite is gated.
"""

import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from gradgauge.gate.record import Comparison
from gradgauge.reports.comparison import conclusion, describe
from studies.repositories import commit, compare

_SLOWDOWN = 0.05


class Suite(NamedTuple):
    release: str
    flags: tuple[str, ...]
    file: str
    line: str  # The planted line goes before the first that is this one.
    benchmark: tuple[str, ...]  # The flags that choose the one to tune on.
    size: int  # One that makes it about 10% slower.


SUITES = [
    Suite("lmfit==1.3.4", (), "lmfit/minimizer.py", "        self.result.nfev += 1\n",
          ("--routine=*.time_minimize",), 250),
    Suite("cattrs==26.2.1", ("--pytest=bench",), "src/cattrs/converters.py",
          "        res = []\n",
          ("--routine=*test_unstructure_attrs_primitives", "--workload=*TUPLE*-BaseConverter"), 50),
]  # fmt: skip


def unpacked(release: str, scratch: Path) -> Path:
    only_source = f"--no-binary={release.partition('=')[0]}"
    download = ("download", "--quiet", "--no-deps", only_source, f"--dest={scratch}", release)
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    (archive,) = scratch.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(scratch, filter="data")
    return scratch / archive.name.removesuffix(".tar.gz")


def study(suite: Suite, folder: Path) -> None:
    source = (file := folder / suite.file).read_text()
    commit(folder, suite.release)

    def gate(planted: str, *flags: str) -> Comparison:
        indent = suite.line.removesuffix(suite.line.lstrip())
        file.write_text(source.replace(suite.line, f"{indent}{planted}\n{suite.line}", 1))
        start = time.monotonic()
        status, found = compare(folder, "HEAD", *suite.flags, *flags)
        seconds = time.monotonic() - start
        print(f"\n{suite.release} with `{planted}`: exit {status} after {seconds:.0f} s")
        print(conclusion(found), found.doubt, flush=True)
        return found

    def slowdown(size: float) -> float:
        (change,) = gate(f"sum(range({round(size)}))", *suite.benchmark).changes
        assert change.time is not None
        return change.time.ratio - 1

    gate("# A harmless comment.")
    # Large slowdowns are measured more exactly, and the cost is linear in the size.
    first, second = (slowdown(factor * suite.size) for factor in (1, 3))
    size = max(suite.size * (1 + 2 * (_SLOWDOWN - first) / (second - first)), 0)
    line = source[: source.index(suite.line)].count("\n") + 1
    print(f"\nThe planted line is {suite.file}:{line}.")
    for change in gate(f"sum(range({round(size)}))").changes:
        for regression in change.regressions():
            causes = change.causes.get(regression.metric, [])[:1]
            cause = "".join(each.describe(regression.metric) for each in causes)
            print(f"    {change.name}: {describe(regression)}. {cause}")


def main(words: list[str]) -> None:
    for suite in (x for x in SUITES if not words or any(word in x.release for word in words)):
        with tempfile.TemporaryDirectory() as place:
            study(suite, unpacked(suite.release, Path(place)))


if __name__ == "__main__":
    main(sys.argv[1:])
