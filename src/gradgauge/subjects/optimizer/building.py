"""Constructing an optimizer as its author meant: from parameters, a model or another optimizer."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.core.errors import Unavailable, is_deliberate
from gradgauge.declarations.variant import Variant, resolve

_USUAL_RATE = 1e-3
_MODEL = ("model", "module", "net", "network")
_INNER = ("optimizer", "base_optimizer", "base", "optim", "opt", "inner_optimizer")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class AnyOptimizer(Variant):
    """Its target is called as `f(params, **options)`, whatever it really takes."""

    def load(self, state: Mapping[str, Any] | None = None) -> Callable[..., Any]:
        target = self.resolved()
        return partial(_build, target, parameters(target), **self.options)


def parameters(target: Any) -> dict[str, inspect.Parameter]:
    """The named ones, with those of any base class that gets its `**kwargs`."""
    found: dict[str, inspect.Parameter] = {}
    bases = [each for each in getattr(target, "__mro__", ())[1:] if "__init__" in vars(each)]
    for each in (target, *(base for base in bases if base is not torch.optim.Optimizer)):
        try:
            own = list(inspect.signature(each).parameters.values())
        except (ValueError, TypeError):
            break
        named = [p for p in own if p.kind not in _VARIADIC]
        if found:  # The subclass supplies what its base requires.
            named = [p for p in named if p.default is not p.empty]
        found |= {p.name: p for p in named if p.name not in found}
        if not any(p.kind == p.VAR_KEYWORD for p in own):
            break
    return found


def takes_groups(target: Any) -> bool:
    declared = parameters(target)
    return "params" in declared or not any(map(_is_model, list(declared.values())[:1]))


def is_refusal(error: BaseException) -> bool:
    """Whether the optimizer's own code chose to raise it, or lacks an option."""
    lacks_an_option = isinstance(error, TypeError) and "keyword argument" in str(error)
    return lacks_an_option or is_deliberate(error)


def as_model(params: Iterable[Tensor]) -> nn.Module:
    """Layers of the usual types around these very parameters, for a factory to sort."""
    layers: list[nn.Module] = []
    for param in params:
        layer: nn.Module
        if param.dim() == 2 and param.numel():
            layer = nn.Linear(param.shape[1], param.shape[0], bias=False, device="meta")
        elif param.dim() == 4 and param.numel():
            outputs, inputs, height, width = param.shape
            layer = nn.Conv2d(inputs, outputs, (height, width), bias=False, device="meta")
        else:
            layer = nn.LayerNorm(list(param.shape), bias=False, device="meta")
        layer.register_parameter("weight", param)  # type: ignore[arg-type]
        layers.append(layer)
    return nn.Sequential(*layers)


def _build(
    target: Any, declared: dict[str, inspect.Parameter], params: Any, /, **options: Any
) -> Any:
    options = {name: _resolved(value) for name, value in options.items()}
    first = next(iter(declared.values()), None)
    for each in list(declared.values())[1:]:
        if each.default is each.empty and each.name not in options:
            options[each.name] = _required(each, params)
    if first and _is_model(first):
        params = as_model(_flat(params))
    elif first and first.name in _INNER:
        inner = options.pop(first.name, torch.optim.Adam)
        theirs = {name: options.pop(name) for name in list(options) if name not in declared}
        params = _build(inner, parameters(inner), params, **theirs)
    return target(params, **options)


def _required(parameter: inspect.Parameter, params: Any) -> Any:
    if _is_model(parameter):
        return as_model(_flat(params))
    usual = {"lr": _USUAL_RATE, "params": params, **dict.fromkeys(_INNER, torch.optim.Adam)}
    if parameter.name not in usual:
        raise Unavailable(
            f"it needs a value for {parameter.name}; give --option {parameter.name}=VALUE"
        )
    return usual[parameter.name]


def _is_model(parameter: inspect.Parameter) -> bool:
    annotated = parameter.annotation is nn.Module or str(parameter.annotation).endswith("nn.Module")
    return parameter.name in _MODEL or (annotated and parameter.name != "params")


def _flat(params: Any) -> list[Tensor]:
    return [p for each in params for p in (each["params"] if isinstance(each, dict) else [each])]


def _resolved(value: Any) -> Any:
    named = isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", value)
    return resolve(value) if named else value
