"""Speed, memory and numerical accuracy of PyTorch optimizers and gradient routines.

Start with `function_routine` or `optimizer_routine`, and pass the result to `assert_accurate` or
`measure`. `record` and `diff` compare two training runs, `audit` checks each operation of one, and
`load` reads stored results.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gradgauge import _autoload  # noqa: F401  Before anything else imports torch.

if TYPE_CHECKING:
    from gradgauge._exports import *  # noqa: F403

__all__ = [  # noqa: F405
    "Audit", "Bound", "Call", "Check", "Diff", "Evaluation", "FunctionRoutine", "HardInputs",
    "Health", "Inputs", "Limit", "OptimizerRoutine", "Parting", "Probe", "Recording",
    "SamplerRoutine", "Scenario", "Unavailable", "UsageError", "Variant", "Workload",
    "assert_accurate", "audit", "cached", "diff", "function_routine", "grade", "hard_histories",
    "invariants", "load", "measure", "models", "optimizer_routine", "record", "regimes", "stepwise",
]  # fmt: skip


def __getattr__(name: str) -> object:
    # Imported on first use, so that `gradgauge --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'gradgauge' has no attribute {name!r}")
    return getattr(import_module("gradgauge._exports"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
