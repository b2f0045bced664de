"""Handing logits to the kernels."""

import math

import torch
from torch import Tensor

from gradgauge_impl._backend import Form
from gradgauge_impl._boundary import operand, own_address
from gradgauge_impl._compiling import opaque
from gradgauge_impl._fused_rows import TRITON, RowKernels, fused_rows
from gradgauge_impl._loading import kernels
from gradgauge_impl._precision import compute_dtype
from gradgauge_impl._rows import Labels
from gradgauge_impl.categorical import drawing, information

_INFORMATION = {
    "fused": RowKernels("information", [], 3, "actions"),
    "triton": RowKernels(TRITON, [], 3),
}


def neglogp(form: Form, logits: Tensor, actions: Labels) -> Tensor:
    if form == "portable":
        return information.neglogp(logits, actions)
    return fused_rows(_INFORMATION[form], information.neglogp, logits, actions)


def entropy(form: Form, logits: Tensor) -> Tensor:
    if form == "portable":
        return information.entropy(logits)
    return fused_rows(_INFORMATION[form], information.entropy, logits)


def noise_mode(
    logits: Tensor, generator: torch.Generator | None, viz: bool
) -> tuple[Tensor, Tensor]:
    """The choice, and with `viz` the noise."""
    device = "cpu" if generator is None else generator.device
    return _noise_mode(
        logits, torch.randint(2**63 - 1, (), generator=generator, device=device), viz
    )


def sample(logits: Tensor, sample_shape: torch.Size, generator: torch.Generator | None) -> Tensor:
    shape, like = (*sample_shape, *logits.shape[:-1]), logits.new_empty((), dtype=torch.float64)
    return _sample(logits, drawing.uniform_like(shape, like, generator))


def _empty_choice(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


def _empty_choice_and_noise(logits: Tensor, _key: Tensor, viz: bool) -> tuple[Tensor, Tensor]:
    noise = logits.new_empty(logits.shape if viz else 0, dtype=compute_dtype(logits.dtype))
    return _empty_choice(logits), noise


@opaque(_empty_choice)
def mode(logits: Tensor) -> Tensor:
    chosen = _empty_choice(logits)
    _launch("mode", _count_shares(logits, work=1), logits, chosen)
    return chosen


@opaque(_empty_choice_and_noise)
def _noise_mode(logits: Tensor, key: Tensor, viz: bool) -> tuple[Tensor, Tensor]:
    chosen, noise = _empty_choice_and_noise(logits, key, viz)
    shown = own_address(noise) if viz else 0
    _launch("noise_mode", _count_shares(logits, work=8), logits, chosen, int(key), shown)
    return chosen, noise


@opaque(lambda _, uniforms: uniforms.new_empty(uniforms.shape, dtype=torch.int64))
def _sample(logits: Tensor, uniforms: Tensor) -> Tensor:
    uniforms, levels = operand(uniforms.double())
    chosen = logits.new_empty(uniforms.shape, dtype=torch.int64)
    shares, size = (
        _count_shares(logits, work=2),
        kernels("drawing").sample_scratch_size(logits.shape[-1]),
    )
    scratch = uniforms.new_empty(shares * size)
    draws = uniforms.numel() // max(math.prod(logits.shape[:-1]), 1)
    arguments = draws, levels, own_address(scratch), size
    _launch("sample", shares, logits, chosen, *arguments)
    return chosen


def _count_shares(logits: Tensor, work: int) -> int:
    return int(kernels("threads").count_shares(work * logits.numel()))


def _launch(kernel: str, shares: int, logits: Tensor, chosen: Tensor, *others: int) -> None:
    logits, address = operand(logits)
    rows, classes = math.prod(logits.shape[:-1]), logits.shape[-1]
    run = getattr(kernels("drawing"), kernel)
    prototype = kernels("elements").PROTOTYPES[logits.dtype]
    run(shares, prototype, rows, classes, address, own_address(chosen), *others)
