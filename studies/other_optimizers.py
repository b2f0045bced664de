"""`verify` on six libraries. Prints the causes of docs/other-optimizers.md, with their classes."""

import os
import re
import subprocess
import sys
from pathlib import Path

from gradgauge.results.store import FILE_NAME, read_run

# Each with the options that some of its classes require.
LIBRARIES = {
    "torch.optim": (),
    "optimi": (),
    "schedulefree": (),
    "prodigyopt": (),
    "torchao.optim": (),
    "pytorch_optimizer": ("num_iterations=4000", "num_data=1000"),
}


def study(library: str, out: Path) -> None:
    flags = [f"--optimizer={library}:*", *(f"--option={each}" for each in LIBRARIES[library])]
    # torchao would compile its step anew for each shape and option.
    variables = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-m", "gradgauge", "verify", *flags, f"--out={out}"]
    subprocess.run(command, env=variables, check=False)
    causes: dict[str, dict[str, None]] = {}
    for result in read_run(out / FILE_NAME).results:
        found = [check.quantity for check in result.checks if not check.passed]
        for cause in found or [re.sub(r"\d+", "N", result.reason)[:70]] * (
            result.status == "error"
        ):
            causes.setdefault(cause, {})[result.setting.routine] = None
    for cause, classes in sorted(causes.items()):
        print(f"{library}, {cause} ({len(classes)}): {', '.join(classes)}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or LIBRARIES:
        study(name, Path("reports/optimizers", name))
