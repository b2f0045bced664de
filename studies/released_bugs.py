"""The gate on bugs that optimizer libraries have fixed, from each fixed release to the faulty one.

The bugs were chosen from changelogs and from the differences between releases, before the gate
was run on them. It gets the class's name and no hint.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from studies.repositories import commit


class Bug(NamedTuple):
    package: str
    target: str
    fixed: str
    faulty: str
    fault: str


BUGS = [
    Bug("pytorch-optimizer", "pytorch_optimizer:ADOPT", "3.4.1", "3.4.0",
        "It normalises by the second moment after updating it."),
    Bug("pytorch-optimizer", "pytorch_optimizer:AdEMAMix", "3.3.2", "3.3.1",
        "`cautious` masks the stored momentum."),
    Bug("pytorch-optimizer", "pytorch_optimizer:SOAP", "3.4.0", "3.3.4",
        "It raises on weights that are not float32."),
    Bug("pytorch-optimizer", "pytorch_optimizer:StableSPAM", "3.8.1", "3.8.0",
        "A zero gradient gives NaN."),
    Bug("pytorch-optimizer", "pytorch_optimizer:Kron", "4.0.0", "3.11.0",
        "It cannot be saved and resumed."),
    Bug("schedulefree", "schedulefree:AdamWScheduleFree", "1.2.4", "1.2.3",
        "It raises in a warm-up from 0."),
    Bug("schedulefree", "schedulefree:SGDScheduleFree", "1.2.5", "1.2.4",
        "`foreach` raises on a group without gradients."),
    Bug("dadaptation", "dadaptation:DAdaptAdaGrad", "3.2", "3.1",
        "It rejects its own default `eps`."),
    Bug("madgrad", "madgrad:MADGRAD", "1.3", "1.2",
        "Weights move at a rate of 0."),
    Bug("prodigyopt", "prodigyopt:Prodigy", "1.1.1", "1.1",
        "It keeps a needless buffer when `beta1` is 0."),
]  # fmt: skip


def compare(bug: Bug, folder: Path) -> subprocess.CompletedProcess[str]:
    for version in (bug.fixed, bug.faulty):
        shutil.rmtree(folder / "src", ignore_errors=True)
        install = ("install", "--quiet", "--no-deps", "--no-compile", f"--target={folder / 'src'}")
        subprocess.run(
            [sys.executable, "-m", "pip", *install, f"{bug.package}=={version}"], check=True
        )
        commit(folder, version)
    # None of these bugs is one of speed, so time gets no verdict.
    flags = (f"--optimizer={bug.target}", "--workload=1000x256", "--budget=0")
    command = [sys.executable, "-m", "gradgauge", "compare", "HEAD~1", "HEAD", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def main(words: list[str]) -> None:
    for bug in (bug for bug in BUGS if not words or any(word in bug.target for word in words)):
        with tempfile.TemporaryDirectory() as folder:
            finished = compare(bug, Path(folder))
        print(
            f"\n{bug.target}, {bug.fixed} to {bug.faulty}: exit {finished.returncode}. {bug.fault}"
        )
        lines = (finished.stdout + finished.stderr).splitlines()
        for line in (line for line in lines if line.startswith(("REGRESSION", "gradgauge:"))):
            print("   ", line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
