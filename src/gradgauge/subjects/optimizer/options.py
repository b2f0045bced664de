"""Other values for an optimizer's options, found from its signature."""

import inspect
import re
import typing
from collections.abc import Mapping
from functools import partial
from typing import Any, TypedDict

from gradgauge.subjects.optimizer.building import parameters
from gradgauge.subjects.targets import Targets

# These choose among kernels, and must not change the result.
SWITCHES = ("foreach", "fused", "triton", "capturable")
# These change how the optimizer must be called.
_LEFT_ALONE = re.compile("differentiable|release|offload|fsdp|shard|distributed|group|_dim$")
_FRACTIONS = re.compile("decay|momentum|dampening|^lr$|_lr$|^beta|^eps|^alpha")
_MAY_BE_ZERO = re.compile(r"^(momentum|weight_decay|beta_?\d?|alpha|rho)$")
CLIPS = re.compile("clip|max.*norm|norm.*max")
# Half of the norm of the scenarios' usual gradients, and less than the elements of their spike.
_CLIP = 0.05


class Options(TypedDict):
    values: Mapping[str, list[Any]]
    not_tried: list[str]  # Those that the trusted class lacks.


def find_options(targets: Targets) -> Options:
    """It imports the classes, and runs neither. Options that the user has set stay as they are."""
    classes = [variant.resolved() for variant in targets.variants()]
    fixed = {*targets.options, *targets.subject_options, *targets.against_options}
    fixed |= {name for each in classes if isinstance(each, partial) for name in each.keywords}
    mine, theirs = (dict(list(parameters(each).items())[1:]) for each in (classes[0], classes[-1]))
    if inspect.isfunction(classes[0]) and inspect.getfullargspec(classes[0]).varkw:
        mine = theirs | mine
    values, not_tried = {}, []
    for name, parameter in mine.items():
        if name not in fixed and not _LEFT_ALONE.search(name) and (found := _values(parameter)):
            if name in SWITCHES or (name in theirs and _alike(found, _values(theirs[name]))):
                values[name] = found
            else:
                not_tried.append(name)
    return {"values": values, "not_tried": not_tried}


def _alike(first: list[Any], second: list[Any]) -> bool:
    return bool(second) and type(first[0]) is type(second[0])


def _values(parameter: inspect.Parameter) -> list[Any]:
    name, default, annotation = parameter.name, parameter.default, parameter.annotation
    if typing.get_origin(annotation) is typing.Literal:
        choices = typing.get_args(annotation)
        return [each for each in choices if each != default and isinstance(each, str | int)]
    if isinstance(default, bool):
        return [not default]
    if default is None:
        kinds = set(re.findall(r"\w+", str(annotation))) - {"typing", "Optional", "None"}
        flag = name in SWITCHES or kinds == {"bool"}
        number = "float" in kinds or annotation is parameter.empty
        return (
            [True, False]
            if flag
            else [_CLIP if CLIPS.search(name) else 0.5] * (number and name != "lr")
        )
    if isinstance(default, tuple | list) and all(type(x) in (int, float) for x in default):
        zeros = [(*default[:n], 0.0, *default[n + 1 :]) for n, x in enumerate(default) if x]
        found = [tuple(_other_fraction(name, x) for x in default), *zeros * ("beta" in name)]
        return found * any(map(_is_float, default))
    if _is_float(default) or (
        type(default) is int and ("float" in str(annotation) or _FRACTIONS.search(name))
    ):
        if CLIPS.search(name) and "grad" in name:
            return [_CLIP]
        return [_other_fraction(name, default), *[0.0] * bool(default and _MAY_BE_ZERO.match(name))]
    # A small count, so that periodic work happens within a short run.
    return [2 if default == 3 else 3] if type(default) is int and default >= 0 else []


def _is_float(value: Any) -> bool:
    return type(value) is float and abs(value) < 1e30


def _other_fraction(name: str, value: float) -> float:
    if name.startswith("eps") and value < 1e-4:
        return 1e-3  # Large enough to matter beside the gradients.
    if value == 0:
        return 0.9 if name == "momentum" else 0.1
    return float(f"{value * (0.9 if 0.5 <= value < 1 else 0.5):.3g}")
