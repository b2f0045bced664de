"""Oracles for torch's own operators, on whatever device they run."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.devices.oracles.formula import Formula, Unsupported

_LSTM = 2  # oneDNN's number for it.


def matmul_backward(grad: Tensor, x: Tensor, other: Tensor, mask: list[bool]) -> tuple[Any, ...]:
    """A kernel may leave the sum over broadcast axes to autograd, or make it itself."""
    left, right = x[None] if x.dim() == 1 else x, other[:, None] if other.dim() == 1 else other
    grad = grad.unsqueeze(-1) if other.dim() == 1 else grad
    grad = grad.unsqueeze(-2) if x.dim() == 1 else grad
    if right.dim() == 2:  # A layer's weight, whose gradient is one product over all the rows.
        of_right = left.flatten(0, -2).mT @ grad.flatten(0, -2) if mask[1] else None
    else:
        of_right = (left.mT @ grad).sum_to_size(right.shape) if mask[1] else None
    of_left = (grad @ right.mT).sum_to_size(left.shape).view(x.shape) if mask[0] else None
    return of_left, of_right if of_right is None else of_right.view(other.shape)


def fused_step(name: str, *, in_float32: bool = False, **given: Any) -> None:
    """Make a fused optimizer's step, whose kernel on the CPU wants GradScaler's numbers in float32.

    With `in_float32`, Adam's bias corrections are rounded as a card's kernel rounds them.
    """
    scale, found = given.pop("grad_scale"), given.pop("found_inf")
    if found is not None and bool(found):
        return
    for gradient in given["grads"] if scale is not None else ():
        gradient.div_(scale)
    if in_float32:
        step = float(given["state_steps"][0])
        first, second = (_rounded_correction(given[beta], step) for beta in ("beta1", "beta2"))
        gain, root = math.sqrt(second) / first, math.sqrt(second)
        given |= {"lr": given["lr"] * gain, "eps": given["eps"] * root}
        given["weight_decay"] /= gain if "adamw" in name else 1
    getattr(torch.ops.aten, name)(given.pop("x"), **given)


def _rounded_correction(beta: float, step: float) -> float:
    """Return 1 - beta ** step with the power in float32, as a share of its exact value."""
    power = beta**step
    return (1 - float(torch.tensor(power).float())) / (1 - power) if power < 1 else 1.0


def _lstm_steps(
    x: Tensor, weights: list[Tensor], state: tuple[Tensor, Tensor], reverse: bool, has_biases: bool
) -> dict[int, tuple[Tensor, ...]]:
    """Return for each time, in the order of the steps, the old and new states and the gates."""
    (hidden, cell), steps = state, dict[int, tuple[Tensor, ...]]()
    inputs = x @ weights[0].T + (weights[2] + weights[3] if has_biases else 0)
    for time in reversed(range(len(x))) if reverse else range(len(x)):
        i, f, g, o = (inputs[time] + hidden @ weights[1].T).chunk(4, -1)
        i, f, g, o, before = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid(), (hidden, cell)
        cell = f * cell + i * g
        hidden = o * cell.tanh()
        steps[time] = (*before, hidden, cell, i, f, g, o)
    return steps


def lstm_layer(input: Tensor, hx_: Tensor, cx_: Tensor, **given: Any) -> tuple[Any, ...]:
    if given["mode"] != _LSTM or given["batch_sizes"]:
        raise Unsupported("it is no plain LSTM")
    weights = [given[f"weight{n}"] for n in range(4)]
    steps = _lstm_steps(input, weights, (hx_, cx_), given["reverse"], given["has_biases"])
    last = [*steps.values()][-1]
    return torch.stack([steps[time][2] for time in sorted(steps)]), last[2], last[3], None


def lstm_layer_backward(
    input: Tensor, hx_: Tensor, cx_tmp: Tensor, **given: Any
) -> tuple[Any, ...]:
    if given["mode"] != _LSTM or given["batch_sizes"]:
        raise Unsupported("it is no plain LSTM")
    weights = [given[f"weight{n}"] for n in range(1, 5)]
    steps = _lstm_steps(input, weights, (hx_, cx_tmp), given["reverse"], given["has_biases"])
    of_output, of_hidden, of_cell = (
        torch.zeros_like(given[like]) if given[name] is None else given[name]
        for name, like in (("grad_output", "output"), ("grad_hy", "hy_"), ("grad_cy", "cy_"))
    )
    of_gates = {}
    for time, (_, old, _, cell, i, f, g, o) in reversed(steps.items()):
        of_hidden, squashed = of_hidden + of_output[time], cell.tanh()
        of_cell = of_cell + of_hidden * o * (1 - squashed * squashed)
        parts = [g * i * (1 - i), old * f * (1 - f), i * (1 - g * g)]
        parts = [*(of_cell * part for part in parts), of_hidden * squashed * o * (1 - o)]
        of_gates[time] = torch.cat(parts, -1)
        of_hidden, of_cell = of_gates[time] @ weights[1], of_cell * f
    gates = torch.stack([of_gates[time] for time in sorted(steps)])
    rows, hiddens = gates.flatten(0, 1), torch.cat([steps[time][0] for time in sorted(steps)])
    of_biases = (rows.sum(0) if given["has_biases"] else None for _ in range(2))
    of_weights = rows.T @ input.flatten(0, 1), rows.T @ hiddens
    return gates @ weights[0], *of_weights, *of_biases, of_hidden, of_cell


_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
TABLE: dict[str, list[Formula]] = {
    "aten.matmul_backward": [Formula(matmul_backward)],
    "aten.mkldnn_rnn_layer": [Formula(lstm_layer)],
    "aten.mkldnn_rnn_layer_backward": [Formula(lstm_layer_backward)],
    **{f"aten.{name}": [Formula(partial(fused_step, name))] for name in _FUSED},
}
# On CUDA and on Ascend alike.
OF_CARDS = TABLE | {
    f"aten.{name}": [
        *TABLE[f"aten.{name}"],
        Formula(partial(fused_step, name, in_float32=True), convention=True),
    ]
    for name in _FUSED[:2]
}
