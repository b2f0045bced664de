"""What the pairs of `of_vision_and_audio` differ in, shown without gradgauge.

A function gives None if the difference has gone.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, randn, tensor
from torch.nn import functional

from studies.functions.pairs import Pair, inputs_of


def _values_at(*inputs: Tensor) -> Callable[[Pair], str | None]:
    def compare(pair: Pair) -> str | None:
        assert pair.trusted is not None
        got = pair.subject(*inputs).flatten()[0].item()
        wide = (x.double() if x.is_floating_point() else x for x in inputs)
        want = pair.trusted(*wide).flatten()[0].item()
        return None if math.isclose(got, want, rel_tol=1e-4) else f"{got:.6g}, not {want:.6g}"

    return compare


def _ignored_label(pair: Pair) -> str | None:
    try:
        pair.subject(randn(2, 3), tensor([1, -100]))
    except RuntimeError as error:
        return f"it raises: {error}"
    return None


def _gradient(function: Any, inputs: list[Tensor], index: int) -> Tensor:
    leaf = inputs[index].detach().requires_grad_()
    result = function(*inputs[:index], leaf, *inputs[index + 1 :])
    return torch.autograd.grad(result.sum(), leaf)[0]


def _huge_tokens(pair: Pair) -> str | None:
    inputs = [1e7 * x for x in inputs_of(pair)]
    fused, plain = (_gradient(each, inputs, 0).isfinite().all() for each in pair[:2])
    return "its gradient is NaN at 1e7, and the plain form's is not" if plain > fused else None


_NEAR = torch.ones(26, 4), torch.ones(26, 4) + 1e-4
_RESET = [*torch.ones(3, 1, 2, 1, 4), tensor([[[-math.inf], [0.0]]])]
DIFFERENCES: dict[str, Callable[[Pair], str | None]] = {
    "kornia rgb_to_grayscale": _values_at(tensor([1.0, 0, 0]).view(3, 1, 1)),
    "timm LabelSmoothingCrossEntropy": _ignored_label,
    "timm Attention": _huge_tokens,
    "torchvision box_iou": _values_at(*1e-3 * tensor([[[0.0, 0, 1, 1]], [[0, 0, 1, 2]]])),
    "MONAI DiceLoss": _values_at(-torch.ones(1, 1, 2, 2) / 2, torch.ones(1, 1, 2, 2)),
    "pytorch-metric-learning LpDistance": _values_at(*_NEAR),
    "pytorch-metric-learning SupConLoss": _values_at(
        functional.normalize(torch.eye(3) + 1), torch.zeros(3, dtype=torch.long)
    ),
    "flash-linear-attention naive_chunk_simple_gla": _values_at(*_RESET),
}
