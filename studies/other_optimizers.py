"""`verify` on optimizers that others wrote. Prints the table of docs/other-optimizers.md."""

import inspect
import sys
from collections.abc import Iterator

import torch

from gradgauge.cases import Filters, select
from gradgauge.engine import evaluate
from gradgauge.errors import UsageError
from gradgauge.metrics.definitions import ACCURACY
from gradgauge.results.records import Result
from gradgauge.sources.optimizers import declare_optimizer, examine_optimizer
from gradgauge.sources.targets import Targets

_DTYPES = ("float32", "bfloat16")
_OPTIONS: dict[str, object] = {"lr": 1e-3}
# Each with the class of torch.optim that it should agree with, if there is one.
_OTHERS = {
    "pytorch_optimizer": dict.fromkeys(
        ("AdaBelief", "AdamP", "Adan", "Lamb", "Lion", "MADGRAD", "Yogi")
    ),
    "optimi": {"Adam": "Adam", "AdamW": "AdamW", "SGD": "SGD", "Lion": None, "StableAdamW": None},
}
_ALIKE: dict[str, dict[str, object]] = {
    "Adam": {"betas": (0.9, 0.99), "eps": 1e-6},
    "SGD": {"momentum": 0.9},
}
# Adafactor's default eps depends on the dtype, so its float64 run would be another algorithm.
_SPECIAL: dict[str, dict[str, object]] = {"SGD": _ALIKE["SGD"], "Adafactor": {"eps": (1e-7, 1e-3)}}
_ALIKE["AdamW"] = _ALIKE["Adam"]


def pairs() -> Iterator[tuple[str, Targets]]:
    for name in sorted(vars(torch.optim)):
        found = getattr(torch.optim, name)
        if isinstance(found, type) and torch.optim.Optimizer in found.__mro__[1:]:
            target, options = (
                f"torch.optim:{name}",
                _OPTIONS | _SPECIAL.get(name, {}),
            )
            forms = [
                form for form in ("foreach", "fused") if form in inspect.signature(found).parameters
            ]
            loop = {"foreach": False} if forms else {}
            yield f"{target}, loop", Targets(target, None, options, loop)
            for form in forms:
                yield f"{target}, {form}", Targets(target, target, options, {form: True}, loop)
    for package, classes in _OTHERS.items():
        for name, twin in classes.items():
            target = f"{package}:{name}"
            yield (
                target,
                Targets(target, twin and f"torch.optim:{twin}", _OPTIONS | _ALIKE.get(name, {})),
            )


def verdicts(targets: Targets) -> Iterator[str]:
    routine = declare_optimizer(targets, examine_optimizer(targets))
    for dtype in _DTYPES:
        filters = Filters(variants=["subject"], dtypes=[dtype], hard=True)
        groups = select({routine.name: routine}, filters)
        yield _summary([evaluate(routine, group, ACCURACY, thorough=True)[0] for group in groups])


def _summary(results: list[Result]) -> str:
    failed = [result for result in results if result.status != "ok"]
    for result in failed:
        print(f"    {result.setting}: {result.reason}", file=sys.stderr)
    kinds: dict[str, list[str]] = {}
    for result in failed:
        kind = result.exception or getattr(result.decisive_check, "quantity", "")
        kinds.setdefault(f"{kind} {result.status}", []).append(result.setting.workload)
    return (
        "; ".join(
            f"{kind}: {', '.join(names) if len(names) < 4 else f'{len(names)} of {len(results)}'}"
            for kind, names in kinds.items()
        )
        or "passes"
    )


def main(words: list[str]) -> None:
    print("| optimizer |", " | ".join(_DTYPES), "|\n| --- | --- | --- |")
    for title, targets in pairs():
        if not words or any(word in title for word in words):
            try:
                cells = list(verdicts(targets))
            except UsageError as refusal:
                cells = [f"refused: {refusal}", ""]
            print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
