"""Saving a module's or the optimizer's real inputs, in the form that `--inputs` reads."""

import inspect
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.core.files import writing_privately
from gradgauge.core.torch_internals import leaves, map_tensors, without_modes
from gradgauge.training.secrets import without_secrets
from gradgauge.training.sites import weights_of

FOLDER, OPTIMIZER = "inputs", "optimizer"


class Capturer:
    """Each is saved at its first call in the watched steps."""

    def __init__(self, patterns: Sequence[str], out: Path) -> None:
        self._patterns, self._folder = patterns, out / FOLDER
        self._saved: dict[str, Path] = {}
        self._matched: set[str] = set()

    def of_module(self, path: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """A pattern may leave out the start of the path."""
        if path in self._saved or not self._is_wanted(path):
            return
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        given = {names[n] if n < len(names) else f"arg{n}": x for n, x in enumerate(args)} | kwargs
        self._save(path, {name: x for name, x in given.items() if all(map(_is_data, leaves(x)))})

    def of_optimizer(self, optimizer: Any) -> None:
        weights = [p for p in weights_of(optimizer) if p.grad is not None]
        if weights and OPTIMIZER not in self._saved and self._is_wanted(OPTIMIZER):
            self._save(OPTIMIZER, {"weights": weights, "grads": [p.grad for p in weights]})

    def notes(self) -> list[str]:
        return [
            f"The real inputs of {name} are in {path}, which only you can read."
            for name, path in self._saved.items()
        ]

    def problems(self) -> list[str]:
        unmatched = (pattern for pattern in self._patterns if pattern not in self._matched)
        return [f"no module that ran is named {name!r}" for name in unmatched]

    def _is_wanted(self, path: str) -> bool:
        found = {p for p in self._patterns if fnmatchcase(path, p) or fnmatchcase(path, f"*.{p}")}
        self._matched |= found
        return bool(found)

    def _save(self, name: str, inputs: dict[str, Any]) -> None:
        def copy(x: Tensor) -> Tensor:
            marked = x.requires_grad and name != OPTIMIZER
            return x.detach().to("cpu", copy=True).requires_grad_(marked)

        path = self._saved[name] = self._folder / (re.sub(r"[^\w.]", "_", name) + ".pt")
        with without_modes(), writing_privately(path) as file:
            torch.save(map_tensors(copy, without_secrets(inputs)), file)


def _is_data(value: object) -> bool:
    return value is None or isinstance(value, Tensor | bool | int | float | str)
