"""A routine for any optimizer, or for each one of a library."""

import inspect
from collections import UserList
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any, TypedDict

import torch
from torch import Tensor

from gradgauge.core.errors import UsageError, explain, unknown
from gradgauge.declarations import models
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.declarations.scenario import Usage
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Workload
from gradgauge.subjects.captured import captured_workload, optimizer_inputs
from gradgauge.subjects.optimizer.building import AnyOptimizer, parameters
from gradgauge.subjects.optimizer.options import Options, find_options
from gradgauge.subjects.optimizer.probing import probe
from gradgauge.subjects.optimizer.scenarios import hard_inputs
from gradgauge.subjects.targets import Targets, load_or_refuse


class Found(TypedDict, total=False):
    """What a worker has found out. Whatever is missing is found when a case needs it."""

    usage: Usage
    options: Options
    against: str | None  # In a library: its namesake, and the user's options that it has.
    takes: list[str]


class _Deferred(UserList[Any]):
    """A list that is made on first use."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self._make()


def examine_optimizer(targets: Targets) -> Found:
    """Refuses an optimizer that cannot be driven."""
    for variant in targets.variants():
        load_or_refuse(variant)
    if "refusal" in (usage := probe(_variants(targets), targets.options)):
        raise UsageError(usage["refusal"])
    return {"usage": usage, "options": find_options(targets)}


def declare_optimizer(
    targets: Targets, found: Found, tensors: Mapping[str, Tensor] | None = None
) -> OptimizerRoutine:
    options, variants = targets.options, _variants(targets)
    workloads = [
        Workload("1000x256", models.random_parameters(models.many_small), options),
        Workload("resnet50", models.random_parameters(models.resnet50), options, threaded=True),
        Workload("gpt2", models.random_parameters(models.gpt2_small), options, tier="large"),
    ]
    if tensors:
        workloads = [captured_workload(optimizer_inputs(tensors), options)]
    declaration = targets.declaration(variants)
    if "options" in found and found["options"]["not_tried"] and "takes" not in found:
        names = ", ".join(found["options"]["not_tried"])
        declaration["note"] = (
            f"The trusted class lacks these options, so they keep their defaults: {names}."
        )
    return OptimizerRoutine(
        **declaration,
        tolerance=targets.tolerance,
        shares_state=False,
        usual_dtypes=workloads[0].dtypes,
        workloads=workloads,
        hard=() if tensors else _Deferred(partial(_hard_inputs, targets, found)),
        usage=cache(lambda: found.get("usage") or probe(variants, options)),
    )


def is_pattern(target: object) -> bool:
    return isinstance(target, str) and not set(target).isdisjoint("*?[")


def examine_library(targets: Targets) -> dict[str, Found]:
    """It only reads signatures, so that no class can keep the others from being checked."""
    classes = _classes(str(targets.target))
    trusted = _classes(str(targets.against)) if is_pattern(targets.against) else None
    found: dict[str, Found] = {}
    for name, cls in classes.items():
        against = targets.against and str(targets.against)
        if trusted is not None:
            against = f"{str(against).partition(':')[0]}:{name}" if name in trusted else None
        found[name] = {"against": against, "takes": list(parameters(cls))}
        for variant in (member := _member(targets, name, found[name])).variants():
            load_or_refuse(variant)
        found[name]["options"] = find_options(member)
    known = sorted({option for each in found.values() for option in each["takes"]} - {"params"})
    for option in sorted({*targets.options, *targets.subject_options} - {*known})[:1]:
        raise unknown("option in these classes called", option, known)
    return found


def declare_library(
    targets: Targets, found: Mapping[str, Found], tensors: Mapping[str, Tensor]
) -> list[OptimizerRoutine]:
    return [declare_optimizer(_member(targets, n, f), f, tensors) for n, f in found.items()]


def _member(targets: Targets, name: str, found: Found) -> Targets:
    shared, own = (
        {key: value for key, value in options.items() if key in found["takes"]}
        for options in (targets.options, targets.subject_options)
    )
    target = f"{str(targets.target).partition(':')[0]}:{name}"
    return replace(
        targets, target=target, against=found["against"], options=shared, subject_options=own
    )


def _classes(pattern: str) -> dict[str, type]:
    """The package's own public optimizers, each under one name."""
    path, _, names = pattern.partition(":")
    try:
        module = import_module(path)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {path}: {explain(error)}") from None
    found: dict[type, str] = {}
    for name in dir(module):
        cls = getattr(module, name, None) if fnmatchcase(name, names) and name[0] != "_" else None
        if (
            isinstance(cls, type)
            and all(hasattr(cls, method) for method in ("step", "zero_grad"))
            and cls.__module__.partition(".")[0] == path.partition(".")[0]
            and cls is not torch.optim.Optimizer
            and not inspect.isabstract(cls)
            and (cls not in found or name == cls.__name__)
        ):
            found[cls] = name
    if not found:
        raise UsageError(f"{path} has no optimizer of its own whose name fits {names!r}")
    return {name: cls for cls, name in found.items()}


def _variants(targets: Targets) -> list[Variant]:
    return [
        AnyOptimizer(**{key.name: getattr(each, key.name) for key in fields(each)})
        for each in targets.variants()
    ]


def _hard_inputs(targets: Targets, found: Found) -> list[Any]:
    try:
        values = (found.get("options") or find_options(targets))["values"]
    except (Exception, SystemExit):  # Its cases will say why it does not import.
        values = {}
    return hard_inputs(targets.options, values)
