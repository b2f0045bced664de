"""Making further inputs that are like the user's one example: its ranges, labels and structure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.tensors import computable

Tensors = dict[str, Tensor]  # By path.
Axes = Sequence[Sequence[str | int]]  # The (path, dimension) pairs that share one size.
Sizes = Sequence[tuple[Axes, int]]


@dataclass(frozen=True)
class Example:
    call: Call  # Its differentiated tensors are marked.
    ignore_index: int = -100

    @cached_property
    def inputs(self) -> Tensors:
        """The tensors among the arguments."""
        return {p: computable(x.detach()) for p, x in Call(self.call.inputs).tensors().items()}

    @cached_property
    def masks(self) -> list[str]:
        return [path for path, x in self.inputs.items() if _is_mask(x)]

    @cached_property
    def varied(self) -> list[str]:
        """The inputs whose values may change freely.

        The others may obey rules, as a cosine does.
        """
        tensors = self.call.tensors()
        floats = [p for p, x in self.inputs.items() if x.is_floating_point() and not _is_mask(x)]
        free = [path for path in floats if tensors[path].requires_grad]
        free = free or [path for path in floats if not _repeats_halves(self.inputs[path])][:1]
        return [path for path in free if self.inputs[path].dim()] or free

    @cached_property
    def labels(self) -> list[str]:
        """The integer tensors that look like indices in no particular order."""
        integers = (p for p, x in self.inputs.items() if x.dtype in (torch.int64, torch.int32))
        return [p for p in integers if p not in self.masks and not _is_ordered(self.inputs[p])]

    @cached_property
    def _sorted(self) -> Tensors:
        return {path: _sorted(self.inputs[path]) for path in self.varied}

    def classes(self, label: str) -> int | None:
        """Return the size of the axis that these labels probably index."""
        x = self.inputs[label]
        top = int(x.max()) if x.numel() else 0
        sizes = [size for path in self.inputs.keys() - {label} for size in self.inputs[path].shape]
        unshared = {size for size in sizes if size not in x.shape} or set(sizes)
        return min((size for size in unshared if size > top), default=None)

    def axes_by_size(self) -> list[list[tuple[str, int]]]:
        """Group the axes that have one size, and so may have to agree.

        Axes along which the values obey a rule are left out, since they cannot be resized.
        """
        found: dict[int, list[tuple[str, int]]] = {}
        ruled = set()
        for path, x in self.inputs.items():
            for dim, size in enumerate(x.shape):
                if size != 1 or (dim == 0 and x.dim() > 1):  # Elsewhere, 1 is for broadcasting.
                    found.setdefault(size, []).append((path, dim))
            if _repeats_halves(x):
                ruled.add(x.shape[-1])
            elif _is_ordered(x) and not _counts_up(x):  # Offsets, and the axis that they divide.
                ruled |= {x.shape[-1], int(x.max())}
        return [axes for size, axes in found.items() if size not in ruled]

    def resized(self, sizes: Sizes, generator: torch.Generator) -> Tensors:
        """Return inputs with these sizes. The varied ones and the labels are drawn anew."""
        tensors, classes = dict(self.inputs), {path: self.classes(path) for path in self.labels}
        for axes, size in sizes:
            old = self.inputs[str(axes[0][0])].shape[int(axes[0][1])]
            for path, dim in ((str(path), int(dim)) for path, dim in axes):
                tensors[path] = _stretched(tensors[path], dim, size)
            own = {path for path, _ in axes}
            classes |= {p: size for p in classes if self.classes(p) == old and p not in own}
        for path, x in tensors.items():
            if path in self.varied:
                tensors[path] = _drawn_like(self._sorted[path], x.shape, generator)
            elif path in classes and x.numel():
                tensors[path] = _labels(x, classes[path], generator)
            elif _counts_up(self.inputs[path]):
                first = self.inputs[path].flatten()[0]
                tensors[path] = (first + torch.arange(x.shape[-1])).expand_as(x).contiguous()
        return tensors

    def repaired(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Restore what held in the example, such as symmetry or rows that sum to 1.

        A function may rely on such a rule although its oracle does not.
        """
        result = dict(tensors)
        for path, like in self.inputs.items():
            x = result[path]
            if not (like.is_floating_point() and like.dim() and like.numel() > 2) or _is_mask(like):
                continue
            wide, slack = like.double(), 4 * torch.finfo(like.dtype).eps + 1e-5
            if (wide >= 0).all() and ((wide.sum(-1) - 1).abs() < slack).all():
                x = x.double().abs().nan_to_num(0, 0, 0)
                x = x.where(x.any(-1, keepdim=True), 1)
                result[path] = x / x.sum(-1, keepdim=True)
            elif (wide.logsumexp(-1).abs() < 4 * slack).all():
                result[path] = x.double().log_softmax(-1)
            elif _is_symmetric(like) and x.shape[-1] == x.shape[-2]:
                result[path] = x.triu() + x.triu(1).mT
        return result

    def rebuilt(self, tensors: Mapping[str, Tensor]) -> Call:
        """Return the example with these tensors in place of its own, in the same dtypes."""
        own = self.call.tensors()
        return self.call.with_tensors(
            tensors[path].detach().to(x.dtype).requires_grad_(x.requires_grad)
            if path in tensors
            else x
            for path, x in own.items()
        )

    def moved_parameters(self, generator: torch.Generator) -> Tensors:
        """Redraw the constant parameters, since weights of 1 and biases of 0 hide faults."""
        state = Call(state=self.call.state).tensors().items()
        learned = {path: computable(x.detach()) for path, x in state if x.requires_grad}
        constant = {path: x for path, x in learned.items() if _is_constant(x)}
        return {path: _drawn_like(_sorted(x), x.shape, generator) for path, x in constant.items()}


def _sorted(x: Tensor) -> Tensor:
    return x.double().flatten().sort().values


def _drawn_like(values: Tensor, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Draw at random quantiles of the sorted `values`, so as to stay within their range."""
    if _is_constant(values):
        if values.numel() and values[0]:
            return values[0] * (0.5 + torch.rand(shape, generator=generator).double())
        return torch.randn(shape, generator=generator).double() / 2
    places = torch.rand(shape, generator=generator, dtype=torch.float64) * (len(values) - 1)
    below, above = values[:-1].take(index := places.long()), values[1:].take(index)
    between = below.lerp(above, places.frac())
    # Nothing lies between an additive mask and an ordinary value.
    return between.where(between.isfinite() & (above - below < 1e4), below)


def _labels(like: Tensor, classes: int | None, generator: torch.Generator) -> Tensor:
    """Draw new labels that include the first and the last class. Negative ones are kept."""
    classes = classes or max(int(like.max()), 0) + 1
    drawn = torch.randint(classes, (like.numel(),), generator=generator)
    drawn[0], drawn[-1] = 0, classes - 1
    return like.where(like < 0, drawn.view(like.shape).to(like.dtype))


def _stretched(x: Tensor, dim: int, size: int) -> Tensor:
    """Resize an axis by repeating or dropping slices in order, so a causal mask stays causal."""
    if not x.shape[dim]:
        return x.new_zeros((*x.shape[:dim], size, *x.shape[dim + 1 :]))
    return x.index_select(dim, torch.arange(size) * x.shape[dim] // size)


def _is_constant(x: Tensor) -> bool:
    return bool((x == x.flatten()[:1]).all()) if x.numel() else True


def _is_mask(x: Tensor) -> bool:
    if x.dtype == torch.bool:
        return x.dim() > 0
    binary = x.numel() > 1 and bool(((x == 0) | (x == 1)).all())
    return binary and (not _is_constant(x) or (not x.is_floating_point() and bool(x.all())))


def _is_ordered(x: Tensor) -> bool:
    """Tell whether integers never fall along the last axis, like positions and offsets."""
    if x.is_floating_point() or x.dtype == torch.bool or not x.dim() or x.shape[-1] < 3:
        return False
    return bool((x.diff() >= 0).all()) and not _is_mask(x) and not _is_constant(x)


def _counts_up(x: Tensor) -> bool:
    return _is_ordered(x) and bool((x.diff() == 1).all())


def _repeats_halves(x: Tensor) -> bool:
    """Tell whether values repeat in two halves or in pairs, like a rotary embedding's cosines."""
    if not (x.is_floating_point() and x.dim() and x.numel()) or x.shape[-1] % 2:
        return False
    repeats = torch.equal(*x.chunk(2, -1)) or torch.equal(x[..., ::2], x[..., 1::2])
    return repeats and not bool((x == x[..., :1]).all())


def _is_symmetric(x: Tensor) -> bool:
    return x.dim() > 1 and torch.equal(x, x.mT) and not _is_constant(x)
