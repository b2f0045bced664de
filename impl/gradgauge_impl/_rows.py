"""Picking a class from each row of scores, and reducing over the rows."""

from typing import Literal

from torch import Tensor

Reduction = Literal["none", "mean", "sum"] | None
# For top-k. It catches the customary mask of -1e9, also after rounding to bfloat16.
MASKED_BELOW = -0.99e9


def check_reduction(reduction: Reduction) -> None:
    if reduction not in (None, "none", "mean", "sum"):
        raise ValueError(f"reduction must be None, 'none', 'mean' or 'sum', got {reduction!r}")


def reduce_rows(values: Tensor, reduction: Reduction) -> Tensor:
    check_reduction(reduction)
    if reduction == "mean":
        return values.mean()
    return values.sum() if reduction == "sum" else values


def pick_class(scores: Tensor, indices: Tensor, name: str) -> Tensor:
    """Each row's score at its index."""
    try:
        return scores.gather(-1, indices.long().unsqueeze(-1)).squeeze(-1)
    except (RuntimeError, IndexError) as error:
        # Checking the range beforehand would wait for the device, and fail under vmap.
        if "out of bounds" not in str(error):
            raise
        raise ValueError(f"{name} must lie in [0, {scores.shape[-1] - 1}]: {error}") from None
