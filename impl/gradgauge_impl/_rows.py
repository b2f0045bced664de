"""Picking a class from each row of scores, and reducing over the rows."""

from typing import Literal, NamedTuple

from torch import Tensor

Reduction = Literal["none", "mean", "sum"] | None
IGNORE_INDEX = -100
# For top-k. It catches the customary mask of -1e9, also after rounding to bfloat16.
MASKED_BELOW = -0.99e9


class Labels(NamedTuple):
    """A class for each row. A row whose class is `ignore_index` has loss 0 and gradient 0."""

    indices: Tensor
    ignore_index: int

    def split(self) -> tuple[Tensor, Tensor]:
        """Classes that are safe to look up, and the mask of ignored rows."""
        indices = self.indices.long()
        ignored = indices == self.ignore_index
        return indices.masked_fill(ignored, 0), ignored

    def counted(self) -> Tensor:
        return (self.indices.long() != self.ignore_index).sum()


def check_reduction(reduction: Reduction) -> None:
    if reduction not in (None, "none", "mean", "sum"):
        raise ValueError(f"reduction must be None, 'none', 'mean' or 'sum', got {reduction!r}")


def reduce_rows(values: Tensor, reduction: Reduction, labels: Labels | None = None) -> Tensor:
    """The mean is over the rows that `labels` does not ignore."""
    check_reduction(reduction)
    if reduction == "mean":
        return values.mean() if labels is None else values.sum() / labels.counted()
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
