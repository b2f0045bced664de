"""Losses and layers of seven public libraries, each against another form of the same formula.

An adapter only brings one side's arguments or results into the other's form.
"""

import math
import runpy
import sys
from collections import Counter
from collections.abc import Callable
from importlib.metadata import distribution
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn, rand, randint, randn
from torch.nn import functional

from studies.functions.differences import DIFFERENCES
from studies.functions.pairs import Pair, verdict

# The one line that a pair needs where its failure is none that a maintainer would act on.
_HINTS: dict[str, dict[str, Any]] = {
    "torchaudio frechet_distance": {"tolerance": 1e-3},
    "flash-linear-attention naive_chunk_linear_attn": {"valid": lambda q: q.shape[1] % 64 == 0},
    "flash-linear-attention delta_rule_chunkwise": {"skip": "*offset"},
}


def without_compiled_parts() -> None:
    """Let torchvision and torchaudio import beside a CPU build of torch, without their C++."""
    if "torchaudio._extension" not in sys.modules:
        sys.modules["torchaudio._extension"] = MagicMock(fail_if_no_align=lambda f: f)
        audio = [f"torchaudio::_{name}_core_loop" for name in ("lfilter", "overdrive")]
        for name in ("torchvision::nms", "torchvision::qnms", *audio):
            torch.library.define(name, "(Tensor a, Tensor b, float c) -> Tensor")


def _plain_forms(family: str) -> Any:
    """Load one of flash-linear-attention's files alone, since its package imports Triton."""
    path = distribution("fla-core").locate_file(f"fla/ops/{family}/naive.py")
    return SimpleNamespace(**runpy.run_path(str(path)))


def _boxes(count: int) -> Tensor:
    corner = 50 * rand(count, 2)
    return torch.cat([corner, corner + 5 + 40 * rand(count, 2)], -1)


def _logits_and_flags() -> list[Tensor]:
    return [randn(8, 5, 12).requires_grad_(), (rand(8, 5, 12) < 0.4).float()]


def _covariance(size: int) -> Tensor:
    factor = randn(size, 4 * size)
    return factor @ factor.T / (4 * size)


def _skew(v: Tensor) -> Tensor:
    x, y, z = v.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).view(*v.shape, 3)


def _rotation_of_a_vector(axis_angle: Tensor) -> Tensor:
    return torch.linalg.matrix_exp(_skew(axis_angle))  # type: ignore[no-any-return]


def _rotation_of_a_unit_quaternion(quaternion: Tensor) -> Tensor:
    real, cross = quaternion[..., :1, None], _skew(quaternion[..., 1:])
    turn: Tensor = 2 * real * cross + 2 * cross @ cross
    return torch.eye(3, dtype=quaternion.dtype) + turn


def _of_kornia() -> dict[str, Pair]:
    from kornia import color, filters, geometry, losses
    from torchvision import ops
    from torchvision.transforms import functional as transforms

    def focal(pred: Tensor, target: Tensor, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
        return ops.sigmoid_focal_loss(pred, target, alpha, gamma)  # type: ignore[no-any-return]

    return {
        "kornia binary_focal_loss_with_logits": Pair(
            losses.binary_focal_loss_with_logits, focal, _logits_and_flags
        ),
        "kornia quaternion_to_rotation_matrix": Pair(
            geometry.quaternion_to_rotation_matrix,
            _rotation_of_a_unit_quaternion,
            lambda: [functional.normalize(randn(16, 4))],
        ),
        "kornia axis_angle_to_rotation_matrix": Pair(
            geometry.axis_angle_to_rotation_matrix, _rotation_of_a_vector, lambda: [randn(16, 3)]
        ),
        "kornia rgb_to_grayscale": Pair(
            color.rgb_to_grayscale, transforms.rgb_to_grayscale, lambda: [rand(2, 3, 16, 20)]
        ),
        "kornia gaussian_blur2d": Pair(
            lambda image: filters.gaussian_blur2d(image, (5, 5), (1.5, 1.5)),
            lambda image: transforms.gaussian_blur(image, [5, 5], [1.5, 1.5]),
            lambda: [rand(2, 3, 16, 20)],
        ),
    }


class _TorchAttention(nn.MultiheadAttention):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, x, x)[0]


def _of_timm() -> dict[str, Pair]:
    from timm import layers, loss
    from timm.layers import activations_me

    return {
        "timm SoftTargetCrossEntropy": Pair(
            loss.SoftTargetCrossEntropy(),
            nn.CrossEntropyLoss(),
            lambda: [randn(16, 10), randn(16, 10).softmax(-1)],
        ),
        "timm LabelSmoothingCrossEntropy": Pair(
            loss.LabelSmoothingCrossEntropy(0.1),
            nn.CrossEntropyLoss(label_smoothing=0.1),
            lambda: [randn(16, 10), randint(10, (16,))],
        ),
        "timm Attention": Pair(
            layers.Attention(32, num_heads=4, qkv_bias=True),
            _TorchAttention(32, 4, batch_first=True),
            lambda: [randn(2, 12, 32)],
        ),
        "timm mish_me": Pair(activations_me.mish_me, functional.mish, lambda: [randn(16, 32)]),
    }


def _of_torchvision() -> dict[str, Pair]:
    from monai.data import box_utils
    from torchvision import ops

    return {
        "torchvision box_iou": Pair(
            ops.box_iou, box_utils.box_iou, lambda: [_boxes(12), _boxes(9)]
        ),
        "torchvision generalized_box_iou_loss": Pair(
            lambda a, b: ops.generalized_box_iou_loss(a, b, eps=0),
            lambda a, b: 1 - ops.generalized_box_iou(a, b).diagonal(),
            lambda: [_boxes(12), _boxes(12)],
        ),
    }


def _dice(logits: Tensor, target: Tensor) -> Tensor:
    p = logits.softmax(1)
    overlap, total = (p * target).flatten(2).sum(-1), (p + target).flatten(2).sum(-1)
    return (1 - (2 * overlap + 1e-5) / (total + 1e-5)).mean()


def _of_monai() -> dict[str, Pair]:
    from monai import losses
    from torchvision import ops

    def one_hot() -> Tensor:
        return functional.one_hot(randint(4, (2, 10, 12)), 4).movedim(-1, 1).float().contiguous()

    return {
        "MONAI FocalLoss": Pair(
            losses.FocalLoss(alpha=0.25),
            lambda logits, target: ops.sigmoid_focal_loss(logits, target, reduction="mean"),
            _logits_and_flags,
        ),
        "MONAI DiceLoss": Pair(
            losses.DiceLoss(softmax=True), _dice, lambda: [randn(2, 4, 10, 12), one_hot()]
        ),
    }


def _supervised_contrast(embeddings: Tensor, labels: Tensor) -> Tensor:
    unit, itself = functional.normalize(embeddings), torch.eye(len(labels), dtype=torch.bool)
    scores = (unit @ unit.T / 0.1).masked_fill(itself, -math.inf).log_softmax(-1)
    positive = (labels[:, None] == labels) & ~itself
    losses = -scores.where(positive, 0).sum(-1) / positive.sum(-1).clamp_min(1)
    return losses.sum() / positive.any(-1).sum()


def _of_metric_learning() -> dict[str, Pair]:
    from pytorch_metric_learning import distances, losses

    return {
        "pytorch-metric-learning LpDistance": Pair(
            distances.LpDistance(normalize_embeddings=False),
            lambda query, known: (query[:, None] - known).norm(dim=-1),
            lambda: [randn(12, 16), randn(10, 16)],
        ),
        "pytorch-metric-learning SupConLoss": Pair(
            losses.SupConLoss(), _supervised_contrast, lambda: [randn(24, 16), randint(4, (24,))]
        ),
    }


def _frechet(mu_x: Tensor, sigma_x: Tensor, mu_y: Tensor, sigma_y: Tensor) -> Tensor:
    factor = torch.linalg.cholesky(sigma_x)
    roots: Tensor = torch.linalg.eigvalsh(factor.mT @ sigma_y @ factor).sqrt()
    return (mu_x - mu_y).square().sum() + (sigma_x + sigma_y).trace() - 2 * roots.sum()


def _of_torchaudio() -> dict[str, Pair]:
    from torchaudio import functional as audio

    return {
        "torchaudio fftconvolve": Pair(
            audio.fftconvolve, audio.convolve, lambda: [randn(3, 64), randn(3, 9)]
        ),
        "torchaudio frechet_distance": Pair(
            audio.frechet_distance,
            _frechet,
            lambda: [randn(6), _covariance(6), randn(6), _covariance(6)],
        ),
    }


def _first(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *inputs: function(*inputs)[0]


def _of_linear_attention() -> dict[str, Pair]:
    linear, delta, gated = map(_plain_forms, ("linear_attn", "delta_rule", "simple_gla"))

    def heads(*shape: int) -> list[Tensor]:
        return [randn(shape), functional.normalize(randn(shape), dim=-1), randn(shape)]

    return {
        "flash-linear-attention naive_chunk_linear_attn": Pair(
            linear.naive_chunk_linear_attn,
            _first(linear.naive_recurrent_linear_attn),
            lambda: heads(2, 128, 3, 8),
        ),
        "flash-linear-attention delta_rule_chunkwise": Pair(
            delta.delta_rule_chunkwise,
            delta.delta_rule_recurrence,
            lambda: [*heads(2, 3, 64, 8), rand(2, 3, 64)],
        ),
        "flash-linear-attention naive_chunk_simple_gla": Pair(
            _first(gated.naive_chunk_simple_gla),
            _first(gated.naive_recurrent_simple_gla),
            lambda: [*heads(2, 70, 3, 8), functional.logsigmoid(randn(2, 70, 3) + 3)],
        ),
    }


def pairs() -> dict[str, Pair]:
    without_compiled_parts()
    torch.manual_seed(0)
    libraries = (_of_kornia, _of_timm, _of_torchvision, _of_monai, _of_metric_learning)
    found = (each() for each in (*libraries, _of_torchaudio, _of_linear_attention))
    return {name: pair for each in found for name, pair in each.items()}


def print_verdicts() -> bool:
    """Return whether every pair passes, has a confirmed difference, or passes with its hint."""
    outcomes = []
    for name, pair in pairs().items():
        outcome, message = verdict(pair)
        if outcome != "pass" and name in DIFFERENCES and (shown := DIFFERENCES[name](pair)):
            outcome, message = "confirmed", f"{message}\nWithout gradgauge: {shown}"
        elif outcome != "pass":
            hinted = name in _HINTS and verdict(pair, **_HINTS[name])[0] == "pass"
            outcome = "passes with one line" if hinted else "NOT CONFIRMED"
        print(f"\n{name}: {outcome}\n{message}".rstrip(), flush=True)
        outcomes.append(outcome)
    print(f"\nlosses_and_layers: {dict(Counter(outcomes))}")
    return "NOT CONFIRMED" not in outcomes
