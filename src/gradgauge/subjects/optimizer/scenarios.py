"""The hard inputs of any optimizer: what models, training loops and users do to it."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gradgauge.core.call import DTYPES, Call, Inputs
from gradgauge.declarations import histories, regimes
from gradgauge.declarations.hard import HardInputs, Maker
from gradgauge.declarations.models import Shapes
from gradgauge.declarations.scenario import ONE_BUFFER, Scenario
from gradgauge.declarations.workload import Workload
from gradgauge.subjects.optimizer.options import CLIPS, SWITCHES

_HALVES = ("bfloat16", "float16")
_COLUMNS = 8
# A vector and a matrix, which many optimizers treat differently.
_PAIR: Shapes = [(64,), (64, _COLUMNS)]
_MODEL: Shapes = [(16, 8, 3, 3), (16,), (24, 16)]
# Odd sizes beyond torch's chunks of 65,536, and whole blocks for state that is quantised.
_LARGE: Shapes = [(1031,), (257, 259), (64, 128)]
_STEPS, _SHORT = 20, 8
_MOST_PAIRS = 100
_LARGE_RATE, _LARGE_DECAY = 0.1, 0.1  # The second is the share of a weight that one step takes.


def hard_inputs(
    options: Mapping[str, Any], values: Mapping[str, Sequence[Any]]
) -> list[HardInputs | Workload]:
    def of(steps: int, names: list[str], suffix: str = "", **kind: bool) -> HardInputs:
        sized = partial(_history, **kind)
        return HardInputs(
            sized, (steps, 64), ("history",), names, options, suffix, searched=not suffix
        )

    def workload(name: str, make: Any, scenario: Scenario, **more: Any) -> Workload:
        more = {"options": options, "dtypes": tuple(DTYPES)} | more
        return Workload(name, make, generated=True, scenario=scenario, **more)

    # JSON has made lists of the tuples.
    values = {k: [tuple(x) if isinstance(x, list) else x for x in v] for k, v in values.items()}
    return [
        of(_STEPS, ["ordinary", *regimes.SCALES, *regimes.VALUES, "steady"]),
        of(_STEPS, ["ordinary"], "missing", missing=True),
        *(workload(*each) for each in (*_of_parameters(), *_of_loops(), *_of_groups(values))),
        *(
            workload(name, _uneven, scenario, options={**options, **tried}, tier=tier)
            for name, scenario, tried in _of_options(values)
            for tier in ["standard" if "_and_" in name else "quick"]
        ),
        *(
            workload(name, make, scenario, options={**options, **tried})
            for name, make, scenario, tried in _of_strong_options(options, values)
        ),
        *(
            workload(
                f"with_{name}_large",
                _large_steps,
                Scenario(switches={name: values[name][0]}, may_raise="on purpose"),
                usual_dtypes=("float32", "bfloat16"),
            )
            for name in SWITCHES
            if name in values
        ),
        workload(
            "resumed",
            # Past 256, where bfloat16 can no longer count.
            _of(_PAIR, 320),
            Scenario(resumes=(1, 301)),
            usual_dtypes=("float32", "bfloat16"),
        ),
        *(
            workload(name, make, scenario, dtypes=_HALVES, usual_dtypes=("bfloat16",))
            for name, make, scenario in (
                ("small_updates", _steady_matrix, Scenario(study="rounding")),
                ("small_decay", _of(_PAIR), Scenario(study="decay", may_raise="on purpose")),
                ("mixed_dtypes", _mixed_dtypes, Scenario(may_raise="on purpose")),
            )
        ),
        of(2000, ["ordinary", "steady"], "long"),
        workload(
            "sharded",
            # The rows split unevenly, and one process gets none of the last weight.
            _of([(16, 8, 3, 3), (17,), (25, 16), (1, 24)], _SHORT),
            Scenario(study="sharding"),
            on_request=True,
        ),
        workload("training", _classification, Scenario(study="training"), on_request=True),
    ]


def _of_parameters() -> Iterator[tuple[str, Maker, Scenario]]:
    optional, model = partial(Scenario, may_raise="on purpose"), _of(_MODEL, _SHORT)
    yield "ordinary_wide", _of(_LARGE, 3), Scenario()
    yield "convolutions", _of([*_MODEL, (8, 16, 1, 1), (8, 4, 5)]), optional(study="descent")
    yield "scalars", _of([(), *_PAIR, (1,)], _SHORT), optional()
    yield "empty_first", _of([(0,), *_PAIR]), optional(study="descent")
    yield "empty_last", _of([*_PAIR, (0, _COLUMNS)]), optional(study="descent")
    # More than one launch of a kernel for many tensors takes.
    yield "many_tensors", _of([(16,), (4, 6)] * 60, 2), optional(study="descent")
    yield "zero_weights", partial(_zero_weights, _of(_PAIR)), optional()
    yield "frozen", _of([(8, 8), *_PAIR, (32,)], _SHORT), optional(frozen=(0, 3))
    for layout in ("channels_last", "transposed", "sliced"):
        yield layout, model, optional(layout=layout)
        yield f"{layout}_gradients", model, optional(gradient_layout=layout)
    yield "contiguous_gradients", model, optional(layout="transposed", gradient_layout="")
    yield "one_buffer", model, optional(layout=ONE_BUFFER, gradient_layout=ONE_BUFFER)
    for form in ("generator", "named"):
        yield f"{form}_parameters", model, Scenario(given_as=form, may_raise="always")


def _of_loops() -> Iterator[tuple[str, Maker, Scenario]]:
    optional, pair = partial(Scenario, may_raise="on purpose"), _of(_PAIR, _SHORT)
    scheduled = _history(_STEPS, 64, scheduled=True)
    yield "ordinary_scheduled", scheduled, Scenario(study="rate")
    yield "tensor_lr", pair, optional(tensor_rate=True)
    yield "tensor_lr_scheduled", scheduled, optional(tensor_rate=True)
    yield "no_gradients", partial(_without_gradients, pair), optional()
    yield "grad_scaler", pair, optional(overflows=(0, 3))
    yield "zero_grad_to_none", pair, optional(zero_grad="to_none")
    yield "zero_grad_to_zero", pair, optional(zero_grad="to_zero")
    yield "closure", pair, optional(closure=True)
    yield "sparse_gradients", pair, Scenario(sparse=True, may_raise="always")
    yield "resumed_early", _of(_PAIR), Scenario(resumes=(0, 1, 2, 7, 13), study="conventions")


def _of_groups(values: Mapping[str, Sequence[Any]]) -> Iterator[tuple[str, Maker, Scenario]]:
    differing = partial(Scenario, groups="differing", may_raise="on purpose")
    others = {name: each[0] for name, each in values.items() if name not in (*SWITCHES, "lr")}
    yield "group_rates", _of(_PAIR * 3, 12), differing()
    if others:
        yield "group_options", _of(_PAIR * 2, 12), differing(group_options=others, invented=True)
    yield "group_added", _of(_PAIR * 2), differing(added_at=4, study="descent")
    yield "group_late", (late := partial(_with_a_late_group, _of(_PAIR * 2, 12))), differing()
    # A kernel may need at least one tensor. Both values are given, since a default may change.
    for name, on in itertools.product((x for x in SWITCHES if x in values), (True, False)):
        yield f"with{'out' * (not on)}_{name}_group_late", late, differing(switches={name: on})
    yield "group_empty", _of(_PAIR * 2, _SHORT), differing(groups="empty")


def _of_options(
    values: Mapping[str, Sequence[Any]],
) -> Iterator[tuple[str, Scenario, dict[str, Any]]]:
    """Each alone, and in pairs. Those with a flag come first, since flags choose the code."""
    alone = [{name: value} for name, each in values.items() for value in each]
    pairs = [{a: values[a][0], b: values[b][0]} for a, b in itertools.combinations(values, 2)]
    pairs.sort(key=lambda pair: -sum(isinstance(value, bool | str) for value in pair.values()))
    for tried in alone + pairs[:_MOST_PAIRS]:
        words = (
            name if value == values[name][0] else f"{name}_{value}" for name, value in tried.items()
        )
        scenario = Scenario(
            switches={name: value for name, value in tried.items() if name in SWITCHES},
            may_raise="on purpose",
            invented=not all(isinstance(value, bool | str) for value in tried.values()),
        )
        rest = {name: value for name, value in tried.items() if name not in SWITCHES}
        yield _plain(f"with_{'_and_'.join(words)}"), scenario, rest


def _plain(name: str) -> str:
    return re.sub(r"\W", "_", re.sub(r"\.0\b|[() ]", "", name))


def _of_strong_options(
    options: Mapping[str, Any], values: Mapping[str, Sequence[Any]]
) -> Iterator[tuple[str, Maker, Scenario, dict[str, Any]]]:
    """Yield the cases for options whose effect, or whose order, the usual values would hide."""
    invented = Scenario(may_raise="on purpose", invented=True)
    decay, rate = options.get("weight_decay"), options.get("lr", _LARGE_RATE)
    if (
        isinstance(rate, float)
        and rate
        and ("weight_decay" in values or (decay and "lr" in values))
    ):
        tried = {"lr": rate} if "lr" in values else {}
        tried |= {"weight_decay": _LARGE_DECAY / rate} if "weight_decay" in values else {}
        yield "with_large_decay", _uneven, invented, tried
    for name in filter(CLIPS.search, values):  # The norm may be each group's, or that of all.
        grouped = replace(invented, groups="differing")
        make = partial(_uneven, shapes=_PAIR * 2)
        yield f"with_{name}_in_groups", make, grouped, {name: values[name][0]}


def _of(shapes: Shapes, steps: int = _STEPS) -> Maker:
    return partial(_random, shapes, steps)


def _random(shapes: Shapes, steps: int, generator: torch.Generator) -> Inputs:
    weights = [0.02 * torch.randn(shape, generator=generator) for shape in shapes]
    history = [0.01 * torch.randn(steps, w.numel(), generator=generator) for w in weights]
    return {"weights": weights, "history": history}


def _history(steps: int, size: int, **kind: bool) -> Maker:
    def make(generator: torch.Generator) -> Inputs:
        inputs = histories.history(steps, size, also=(_COLUMNS * size,), **kind)(generator)
        inputs["weights"][-1] = inputs["weights"][-1].view(-1, _COLUMNS)
        return inputs

    return make


def _uneven(generator: torch.Generator, shapes: Shapes = _PAIR) -> Inputs:
    """A spike and a lull, without which clipping and running maxima would change nothing."""
    scales = torch.tensor([1, 1, 8, 1, 0.05, 0.05, 0.05, 1])[:, None]
    inputs = _random(shapes, len(scales), generator)
    return inputs | {"history": [scales * each for each in inputs["history"]]}


def _large_steps(generator: torch.Generator) -> Inputs:
    """A kernel's vector loop and its tail, with updates that show in a half type."""
    inputs = _random([(1031,), (64, 67)], _SHORT, generator)
    return inputs | {"history": [1000 * each for each in inputs["history"]]}


def _zero_weights(make: Maker, generator: torch.Generator) -> Inputs:
    inputs = make(generator)
    return inputs | {"weights": list(map(torch.zeros_like, inputs["weights"]))}


def _without_gradients(make: Maker, generator: torch.Generator) -> Inputs:
    skipped = torch.isin(torch.arange(_SHORT), torch.tensor([0, 3]))
    return make(generator) | {"skipped": skipped[:, None].repeat(1, len(_PAIR))}


def _with_a_late_group(make: Maker, generator: torch.Generator) -> Inputs:
    inputs = make(generator)
    skipped = torch.zeros(len(inputs["history"][0]), len(inputs["weights"]), dtype=torch.bool)
    skipped[:4, -len(_PAIR) :] = True
    return inputs | {"skipped": skipped}


def _mixed_dtypes(generator: torch.Generator) -> Call:
    inputs = _random(_PAIR * 2, _SHORT, generator)
    for tensors in inputs.values():
        tensors[1:3] = [x.bfloat16() for x in tensors[1:3]]
    return Call(kwargs=inputs)


def _steady_matrix(generator: torch.Generator) -> Inputs:
    """Values of like size, so that all the updates are about the same share of their weights."""
    weight, grad = (
        size
        * (1 + torch.rand(128, 128, generator=generator))
        * torch.randn(128, 128, generator=generator).sign()
        for size in (0.02, 0.01)
    )
    return {"weights": [weight], "history": [grad.view(1, -1).repeat(64, 1)]}


def _classification(generator: torch.Generator) -> Inputs:
    """Three layers of 16, 32, 32 and 4 units learn the classes that a random network gives."""
    fixed = torch.Generator().manual_seed(0)
    features, first, second = (
        torch.randn(s, generator=fixed) for s in ((1024, 16), (16, 8), (8, 4))
    )
    weights = [
        torch.randn(shape, generator=generator)
        / math.sqrt(inputs)
        * (1 if len(shape) == 2 else 0.1)
        for inputs, outputs in itertools.pairwise((16, 32, 32, 4))
        for shape in ((outputs, inputs), (outputs,))
    ]
    labels = ((features @ first / 4).tanh() @ second).argmax(1)
    return {"weights": weights, "features": features, "labels": labels}
