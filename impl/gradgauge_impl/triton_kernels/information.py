"""-log p(action) and the entropy of each row of logits, as one launch for each pass.

As on the CPU, the forward pass leaves three numbers for each row: its maximum, the sum of
exp(logit - maximum), and the mean of logit - maximum. A program takes a tile of ROWS by COLUMNS.
Row r of the logits starts at (r // inner) * outer_stride + (r % inner) * row_stride.

`tl.exp` is approximate on CUDA, by about 2e-7 of each probability, which the bounds allow.
"""

import triton
import triton.language as tl

from gradgauge_impl.triton_kernels.elements import divide, load, store

TILE = 2048


@triton.jit
def _rows(
    turn: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    row_stride: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Their numbers, which of them exist, and where they start."""
    row = tl.cast(turn, tl.int64) * ROWS + tl.arange(0, ROWS).to(tl.int64)
    return row, row < rows, (row // inner) * outer_stride + (row % inner) * row_stride


@triton.jit
def _tile(
    starts: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    classes: tl.tensor,
    column_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The logits, with -inf beyond the end, their columns, and which of them exist."""
    column = (first + tl.arange(0, COLUMNS))[None, :]
    mask = present[:, None] & (column < classes)
    logits = load(starts[:, None] + column.to(tl.int64) * column_stride, mask)
    return tl.where(mask, logits, -float("inf")), column, mask


@triton.jit
def _shift(logits: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    """exp(-1e3) is 0 even in float64, and unlike -inf it can be multiplied by that 0."""
    shifted = logits - maximum[:, None]
    return tl.where(shifted < -1e3, -1e3, shifted)


@triton.jit
def _chosen(
    labels: tl.tensor,
    present: tl.tensor,
    ignore_index: tl.tensor,
    starts: tl.tensor,
    classes: tl.tensor,
    column_stride: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The actions, their logits, and the ignored rows. An action out of range has the logit NaN."""
    action = tl.load(labels, present).to(tl.int64)
    valid = present & (action >= 0) & (action < classes)
    logit = tl.where(valid, load(starts + action * column_stride, valid), float("nan"))
    return action.to(tl.int32), logit, action == ignore_index


@triton.jit(do_not_specialize=["turns", "ignore_index"])
def forward(
    turns: tl.tensor, logits: tl.tensor, rows: tl.tensor, classes: tl.tensor, inner: tl.tensor,
    outer_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, labels: tl.tensor,
    label_stride: tl.tensor, ignore_index: tl.tensor, memo: tl.tensor, values: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """-log p, or without `labels` the entropy."""
    wide: tl.constexpr = memo.dtype.element_ty
    for turn in range(tl.program_id(0), turns, tl.num_programs(0)):
        row, present, offsets = _rows(turn, rows, inner, outer_stride, row_stride, ROWS)
        starts = logits + offsets
        best = tl.full((ROWS, COLUMNS), -float("inf"), wide)
        for first in range(0, classes, COLUMNS):
            x, _, _ = _tile(starts, present, first, classes, column_stride, COLUMNS)
            best = tl.where(x > best, x, best)
        maximum = tl.max(best, 1)

        # Each lane has a sum of its own, or a large term would swallow many small ones.
        masses, moments = tl.zeros((ROWS, COLUMNS), wide), tl.zeros((ROWS, COLUMNS), wide)
        for first in range(0, classes, COLUMNS):
            x, _, _ = _tile(starts, present, first, classes, column_stride, COLUMNS)
            shifted = _shift(x, maximum)
            weights = tl.exp(shifted)
            masses += weights
            moments += weights * shifted
        mass = tl.sum(masses, 1)
        mean = divide(tl.sum(moments, 1), mass)
        tl.store(memo + 3 * row, maximum, present)
        tl.store(memo + 3 * row + 1, mass, present)
        tl.store(memo + 3 * row + 2, mean, present)

        if labels is None:
            value = tl.log(mass) - mean
        else:
            own = labels + row * label_stride
            _action, logit, ignored = _chosen(
                own, present, ignore_index, starts, classes, column_stride
            )
            value = tl.where(ignored, 0.0, tl.log(mass) + (maximum - logit))
        tl.store(values + row, value, present)


@triton.jit(do_not_specialize=["turns", "ignore_index"])
def backward(
    turns: tl.tensor, logits: tl.tensor, rows: tl.tensor, classes: tl.tensor, inner: tl.tensor,
    outer_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, labels: tl.tensor,
    label_stride: tl.tensor, ignore_index: tl.tensor, memo: tl.tensor, upstream: tl.tensor,
    upstream_stride: tl.tensor, gradient: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """p - one_hot(action), or without `labels` p * (mean - shifted). Each tile is a turn."""
    across = (classes + COLUMNS - 1) // COLUMNS
    for turn in range(tl.program_id(0), turns, tl.num_programs(0)):
        row, present, offsets = _rows(turn // across, rows, inner, outer_stride, row_stride, ROWS)
        starts = logits + offsets
        x, column, mask = _tile(
            starts, present, turn % across * COLUMNS, classes, column_stride, COLUMNS
        )
        shifted = _shift(x, tl.load(memo + 3 * row, present))
        weight = tl.load(upstream + row * upstream_stride, present)
        chances = tl.exp(shifted) * divide(weight, tl.load(memo + 3 * row + 1, present))[:, None]
        if labels is None:
            slope = chances * (tl.load(memo + 3 * row + 2, present)[:, None] - shifted)
        else:
            own = labels + row * label_stride
            action, logit, ignored = _chosen(
                own, present, ignore_index, starts, classes, column_stride
            )
            slope = tl.where(column == action[:, None], chances - weight[:, None], chances)
            # A masked action has no gradient, and one that is out of range makes its row NaN.
            slope = tl.where((logit == -float("inf"))[:, None], 0 * tl.exp(shifted), slope)
            slope = tl.where((logit == logit)[:, None], slope, float("nan"))
            slope = tl.where(ignored[:, None], 0.0, slope)
        store(gradient + row[:, None] * classes + column, slope, mask)
