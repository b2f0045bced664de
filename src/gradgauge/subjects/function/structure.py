"""What holds of an example's floats and masks, and how to make other values obey it too.

A function may rely on a rule, such as symmetry, that its trusted code does not need. Inputs that
break the rule would make right code fail. Each rule here is one that random values almost never
obey by chance, so finding it in the example shows that the user meant it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

# So few values may lie in a range, or in order, by chance.
_FEWEST_IN_A_RANGE, _FEWEST_IN_ORDER, _FEWEST_BOXES = 4, 8, 4
_MASKED, _CORNER = -1e4, 64
_CONDITION = 30  # Of a positive definite matrix that is made from any other.


class Rule(NamedTuple):
    """One kind of structure. All its functions take float64 tensors.

    Args:
        words: What reports say of an input that obeys it.
        restore: Makes any values obey it.
        is_valid: For a rule that restoring may miss, as where all values are zero.
        along: Takes an input and a change of it, and keeps the part that preserves the rule.
        fixed_last_axis: Whether the rule needs the last axis to keep its size.
        keeps_range: Whether restoring leaves values in [0, 1] there.
    """

    words: str
    restore: Callable[[Tensor], Tensor]
    is_valid: Callable[[Tensor], bool] = lambda x: True
    along: Callable[[Tensor, Tensor], Tensor] | None = None
    fixed_last_axis: bool = False
    keeps_range: bool = False


class Levels(NamedTuple):
    """The two values of a mask."""

    off: float
    on: float

    def flags(self, x: Tensor) -> Tensor:
        return (x == self.on).double()

    def values(self, flags: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.full(flags.shape, self.off, dtype=dtype).masked_fill_(flags != 0, self.on)


def levels_of(x: Tensor) -> Levels | None:
    """Return the values of a mask: True and False, 1 and 0, 1 and -1, or 0 and minus infinity."""
    if x.dtype == torch.bool or not x.dim() or x.numel() < 2:
        return Levels(0, 1) if x.dtype == torch.bool and x.dim() else None
    low, high = x.min().item(), x.max().item()
    if low == high:
        return Levels(0, 1) if low == 1 and not x.is_floating_point() else None
    usual = (low, high) in ((0, 1), (-1, 1)) or (high == 0 and low <= _MASKED)
    return Levels(low, high) if usual and ((x == low) | (x == high)).all() else None


def rule_of(x: Tensor) -> Rule | None:
    """Return the rule that a floating-point tensor obeys, if any.

    >>> rule_of(torch.randn(4, 8).softmax(-1)).words
    'sums to 1 along axis 1'
    """
    if x.numel() < 3 or x.isnan().any():
        return None
    slack = 2 * torch.finfo(x.dtype).eps + 1e-5
    wide = x.double()
    return next(_of_matrices(wide, slack), None) or next(_of_rows(wide, slack), None)


def rule_of_mask(flags: Tensor) -> Rule | None:
    """Return the rule that a mask obeys, if any."""
    if is_constant(flags) or flags.numel() < _FEWEST_IN_ORDER:
        return None
    if flags.dim() > 1 and flags.shape[-1] == flags.shape[-2] > 2:
        for side, keep in (("lower", torch.tril), ("upper", torch.triu)):
            if torch.equal(keep(flags), flags):
                return Rule(f"is {side} triangular", keep)
        if torch.equal(flags, flags.mT):
            return Rule("is symmetric", _symmetric, _is_square)
    for dim in reversed(range(flags.dim())):
        if flags.dim() > 1 and (flags.sum(dim) == 1).all():
            return Rule(f"is one-hot along axis {dim}", partial(_one_hot, dim))
    return _in_order(flags, "has all its padding on one side")


def lies_in_the_unit_range(x: Tensor) -> bool:
    within = x.numel() >= _FEWEST_IN_A_RANGE and bool(((x >= 0) & (x <= 1)).all())
    return within and not is_constant(x)


def into_the_unit_range(x: Tensor) -> Tensor:
    return x.where((x >= 0) & (x <= 1), x.abs().frac().nan_to_num(0))


def is_constant(x: Tensor) -> bool:
    return bool((x == x.flatten()[:1]).all()) if x.numel() else True


def repeats_halves(x: Tensor) -> bool:
    """Tell whether values repeat in two halves or in pairs, like a rotary embedding's cosines."""
    if not (x.is_floating_point() and x.dim() and x.numel()) or x.shape[-1] % 2:
        return False
    repeats = torch.equal(*x.chunk(2, -1)) or torch.equal(x[..., ::2], x[..., 1::2])
    return repeats and not bool((x == x[..., :1]).all())


def _of_matrices(x: Tensor, slack: float) -> Iterator[Rule]:
    if x.dim() < 2 or x.shape[-1] != x.shape[-2] or is_constant(x) or not x.isfinite().all():
        return
    if x.shape[-1] > _CORNER and not _may_have_structure(x, slack):
        return
    diagonal, near = _diagonal(x), slack * float(x.abs().max())
    lower, upper = torch.equal(x.tril(), x), torch.equal(x.triu(), x)
    if lower or upper:
        yield _triangular(lower, upper, diagonal)
    elif (x - x.mT).abs().max() <= near:
        smallest = torch.linalg.eigvalsh(x).min()
        if smallest >= -near:
            words = f"is symmetric and positive {'semi' * bool(smallest <= near)}definite"
            unit = bool(((diagonal - 1).abs() <= slack).all())
            restore = partial(_positive_definite, unit)
            yield Rule(words + ", with a diagonal of 1" * unit, restore, _has_a_factor, _mirrored)
        elif not diagonal.any():
            words = "is symmetric, with a diagonal of 0"
            yield Rule(words, _hollow, _is_square, lambda _, d: _hollow(d + d.mT) / 2, False, True)
        yield Rule("is symmetric", _symmetric, _is_square, _mirrored, keeps_range=True)
    elif (x + x.mT).abs().max() <= near:
        yield Rule("is skew-symmetric", _skew, _is_square, lambda _, d: (d - d.mT) / 2)
    elif (x.mT @ x - torch.eye(x.shape[-1])).abs().max() <= slack:
        yield Rule("is orthogonal", _rotation, _is_square, lambda q, d: (d - q @ d.mT @ q) / 2)


def _may_have_structure(x: Tensor, slack: float) -> bool:
    """Look at a corner of a large matrix, since the whole of it would take seconds."""
    corner, near = x[..., :_CORNER, :_CORNER], slack * float(x.abs().max())
    mirrored = (corner.abs() - corner.mT.abs()).abs().max() <= near
    triangular = not (corner.tril(-1).any() and corner.triu(1).any())
    return bool(mirrored or triangular or (x[..., 0].norm(dim=-1) - 1).abs().max() <= slack)


def _of_rows(x: Tensor, slack: float) -> Iterator[Rule]:
    for dim in (dim for dim in reversed(range(x.dim())) if x.shape[dim] > 1):
        axis = f"along axis {dim}"
        if (x >= 0).all() and ((x.sum(dim) - 1).abs() < slack).all():
            along = partial(_across, dim, torch.ones_like)
            yield Rule(f"sums to 1 {axis}", partial(_distribution, dim), along=along)
        elif (x.logsumexp(dim).abs() < 8 * slack).all():
            along = partial(_across, dim, torch.exp)
            yield Rule(f"holds log-probabilities {axis}", partial(_logarithms, dim), along=along)
        elif ((x.norm(dim=dim) - 1).abs() < slack).all():
            along = partial(_across, dim, torch.clone)
            yield Rule(f"has unit length {axis}", partial(_unit, dim), along=along)
    if x.shape[-1] == 4 and x.numel() >= 4 * _FEWEST_BOXES and _are_boxes(x):
        yield Rule("holds boxes by their corners", _boxes, _are_boxes, None, True, True)
    if x.shape[-1] >= _FEWEST_IN_ORDER and (rule := _in_order(x, "is sorted")):
        yield rule


def _in_order(x: Tensor, words: str) -> Rule | None:
    steps = x.diff()
    falls, rises = bool((steps < 0).any()), bool((steps > 0).any())
    if falls == rises or x.shape[-1] < _FEWEST_IN_A_RANGE:
        return None
    return Rule(words, lambda new: new.sort(descending=falls).values, keeps_range=True)


def _triangular(lower: bool, upper: bool, diagonal: Tensor) -> Rule:
    kinds = {"0": diagonal == 0, "1": diagonal == 1, "positive values": diagonal > 0}
    kind = next((name for name, holds in kinds.items() if holds.all()), "")

    def off_diagonal(x: Tensor) -> Tensor:
        return torch.zeros_like(x) if lower and upper else x.tril(-1) if lower else x.triu(1)

    def restore(x: Tensor) -> Tensor:
        # A random triangular matrix is nearly singular, unless its diagonal dominates.
        rest = off_diagonal(x)
        size = 2 * rest.norm(dim=-1)
        if kind == "1":
            return _with_diagonal(rest / size.clamp_min(1)[..., None], torch.ones_like(size))
        own = _diagonal(x)
        new = (own.abs() + size) * (kind != "0")
        return _with_diagonal(rest, new if kind else new.copysign(own))

    def along(_: Tensor, change: Tensor) -> Tensor:
        return _with_diagonal(off_diagonal(change), _diagonal(change) * (kind not in ("0", "1")))

    def is_valid(x: Tensor) -> bool:
        return _is_square(x) and (kind == "0" or bool(_diagonal(x).all()))

    shape = "diagonal" if lower and upper else f"{'lower' if lower else 'upper'} triangular"
    return Rule(
        f"is {shape}{f', with {kind} on its diagonal' * bool(kind)}", restore, is_valid, along
    )


def _positive_definite(unit_diagonal: bool, x: Tensor) -> Tensor:
    x = _symmetric(x)
    values = torch.linalg.eigvalsh(x)
    shift = (values.abs().amax(-1) / _CONDITION - values[..., 0]).clamp_min(0)
    x = _with_diagonal(x, _diagonal(x) + shift[..., None])
    scale = _diagonal(x).rsqrt()
    return x * (scale[..., None] * scale[..., None, :]) if unit_diagonal else x


def _has_a_factor(x: Tensor) -> bool:
    return _is_square(x) and not torch.linalg.cholesky_ex(x).info.any()


def _is_square(x: Tensor) -> bool:
    return x.shape[-1] == x.shape[-2]


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1)


def _with_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    return x.diagonal_scatter(diagonal, dim1=-2, dim2=-1)


def _symmetric(x: Tensor) -> Tensor:
    return x.triu() + x.triu(1).mT


def _hollow(x: Tensor) -> Tensor:
    return x.triu(1) + x.triu(1).mT


def _skew(x: Tensor) -> Tensor:
    return x.triu(1) - x.triu(1).mT


def _mirrored(_: Tensor, change: Tensor) -> Tensor:
    return (change + change.mT) / 2


def _rotation(x: Tensor) -> Tensor:
    q: Tensor = torch.linalg.qr(x).Q
    return torch.cat([q[..., :1] * q.det().sign()[..., None, None], q[..., 1:]], -1)


def _distribution(dim: int, x: Tensor) -> Tensor:
    x = x.abs().nan_to_num(0, 0, 0)
    x = x.where(x.any(dim, keepdim=True), 1)
    return x / x.sum(dim, keepdim=True)


def _logarithms(dim: int, x: Tensor) -> Tensor:
    return x.where((x > -math.inf).any(dim, keepdim=True), 0).log_softmax(dim)


def _unit(dim: int, x: Tensor) -> Tensor:
    x = x.nan_to_num(0, 0, 0)
    x = x.where(x.any(dim, keepdim=True), 1)
    unit: Tensor = x / x.norm(dim=dim, keepdim=True)
    return unit


def _across(dim: int, normal_at: Callable[[Tensor], Tensor], x: Tensor, change: Tensor) -> Tensor:
    normal = _unit(dim, normal_at(x))
    return change - normal * (normal * change).sum(dim, keepdim=True)


def _one_hot(dim: int, flags: Tensor) -> Tensor:
    """Keep one of each row's flags. Which one turns from row to row, so that all classes occur."""
    rows = flags.movedim(dim, -1)
    turns = torch.arange(rows.shape[:-1].numel()).view(*rows.shape[:-1], 1)
    ranks = rows + (torch.arange(rows.shape[-1]) + turns) % rows.shape[-1] / rows.shape[-1]
    return torch.zeros_like(rows).scatter_(-1, ranks.argmax(-1, True), 1).movedim(-1, dim)


def _are_boxes(x: Tensor) -> bool:
    return bool((x[..., 2:] > x[..., :2]).all())


def _boxes(x: Tensor) -> Tensor:
    first, second = x[..., :2], x[..., 2:]
    return torch.cat([first.minimum(second), first.maximum(second)], -1)
