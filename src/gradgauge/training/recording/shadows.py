"""The twin's memory: for each storage of the real run, its values in float64 and their history.

A shadow has the layout of the real storage, so that every view of that storage is the same view of
the shadow. A storage that has no shadow is exact as it is, like a batch or a frozen weight.

Code that torch's dispatcher never sees, such as a Triton kernel, may write to a storage. So a few
of the real values are kept with each shadow, and if those have changed, the shadow is dropped.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradgauge.core.snapshots import is_plain
from gradgauge.core.torch_internals import copy_on_write
from gradgauge.numerics.formats import UNIT_ROUNDOFFS, name_of

UNSEEN = "a kernel that torch's dispatcher does not see"
_PROBED = 8


@dataclass(frozen=True, slots=True)
class Trail:
    """How a storage's values came about. `Point` explains the fields."""

    line: str = ""
    behind: int = 0
    nearest: int = 0
    work: str = "float64"
    leaf: str = "float32"
    blur: float = 0.0
    why_blurred: str = ""

    def without_points(self) -> "Trail":
        return replace(self, behind=0, nearest=0)

    def blurred(self, why: str, by: float | None = None) -> "Trail":
        """Return the trail of values that have an error of the real run, by default all of it."""
        by = UNIT_ROUNDOFFS[self.work] if by is None else by
        return replace(self, blur=by, why_blurred=why) if by > self.blur else self


def merged(trails: Iterable[Trail], line: str, *formats: str) -> Trail:
    """Return the trail of a result that is computed from these, in these formats."""
    behind = nearest = 0
    works, leaves, worst = {"float64", *formats}, {"float32"}, Trail()
    for trail in trails:
        behind |= trail.behind
        nearest |= trail.nearest
        works.add(trail.work)
        leaves.add(trail.leaf)
        worst = trail if trail.blur > worst.blur else worst
    work, leaf = (max(sorted(each), key=UNIT_ROUNDOFFS.__getitem__) for each in (works, leaves))
    return Trail(line, behind, nearest, work, leaf, worst.blur, worst.why_blurred)


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def format_of(x: Tensor) -> str:
    name = name_of(x.dtype.to_real())
    return name if name in UNIT_ROUNDOFFS else "float64"


def wide(dtype: torch.dtype) -> torch.dtype:
    floating = torch.float64 if dtype.is_floating_point else dtype
    return torch.complex128 if dtype.is_complex else floating


class _Shadow(NamedTuple):
    values: Tensor  # Flat, with complex numbers as pairs.
    dtype: torch.dtype  # Of the real storage's numbers.
    probe: str


class Shadows:
    """Its methods must run outside of dispatch modes."""

    def __init__(self) -> None:
        self._shadows = WeakKeyDictionary[Any, _Shadow]()
        self._trails = WeakKeyDictionary[Any, tuple[int, Trail]]()
        self._step = 0

    def clear(self) -> None:
        self._shadows.clear()
        self._trails.clear()

    def next_step(self) -> None:
        """From now on, the bits in `behind` stand for the points of another step."""
        self._step += 1

    def has(self, x: Tensor) -> bool:
        return is_plain(x) and x.untyped_storage() in self._shadows

    def trail(self, x: Tensor) -> Trail:
        """Return its trail. Call it after `exact`, which finds out about unseen writes."""
        if not is_plain(x):
            return Trail(work=format_of(x)).blurred("a sparse, quantised or other special tensor")
        if (found := self._trails.get(x.untyped_storage())) is None:
            return merged([Trail(leaf=format_of(x))], "", format_of(x))
        return found[1] if found[0] == self._step else found[1].without_points()

    def note(self, x: Tensor, trail: Trail) -> None:
        if is_plain(x):
            self._trails[x.untyped_storage()] = self._step, trail

    def exact(self, x: Tensor, *, writable: bool = False) -> Tensor:
        """Return the twin's form of a tensor. It is a view of the shadow, if there is one."""
        if (shadow := self.verify(x)) is None and writable:
            whole = _whole(x, x.dtype.to_real()).cpu()
            shadow = self._keep(x, whole.to(wide(whole.dtype), copy=True))
        if shadow is None:
            return x.detach().cpu().to(wide(x.dtype))
        values = shadow.values.view(torch.complex128) if x.is_complex() else shadow.values
        view = values.as_strided(x.shape, x.stride(), x.storage_offset())
        return view.conj() if x.is_conj() else view

    def take(self, x: Tensor, exact: Tensor, *, shared: bool = False) -> None:
        """Make `exact` the twin's form of a new result. A `shared` one is another's shadow."""
        count = x.untyped_storage().nbytes() // x.itemsize
        alike = exact.stride() == x.stride() and exact.storage_offset() == x.storage_offset() == 0
        if alike and x.numel() == count and exact.dtype == wide(x.dtype) and not exact.is_conj():
            flat = exact.as_strided((count,), (1,))
            flat = flat.view(torch.float64) if x.is_complex() else flat
            self._keep(x, copy_on_write(flat) if shared else flat)
        else:
            self.exact(x, writable=True).copy_(exact)

    def confirm(self, x: Tensor) -> None:
        """Note that the twin has made the write that the real storage has just had."""
        if (shadow := self._shadows.pop(x.untyped_storage(), None)) is None:
            return
        if len(shadow.values) * shadow.dtype.itemsize == x.untyped_storage().nbytes():
            self._keep(x, shadow.values)

    def drop(self, x: Tensor) -> None:
        if is_plain(x):
            self._shadows.pop(x.untyped_storage(), None)

    def lose(self, x: Tensor, why: str) -> None:
        """Let the twin go on from the real values, with all of their error."""
        self.drop(x)
        self.note(x, self.trail(x).blurred(why))

    def verify(self, x: Tensor) -> _Shadow | None:
        """Return its shadow, after dropping one that no longer matches the real storage."""
        if not is_plain(x) or (shadow := self._shadows.get(x.untyped_storage())) is None:
            return None
        if shadow.dtype != x.dtype.to_real():
            self.lose(x, "a view of a tensor's bits as another dtype")
        elif shadow.probe != _probe(x):
            self.lose(x, UNSEEN)
        else:
            return shadow
        return None

    def _keep(self, x: Tensor, values: Tensor) -> _Shadow:
        shadow = self._shadows[x.untyped_storage()] = _Shadow(values, x.dtype.to_real(), _probe(x))
        return shadow


def _whole(x: Tensor, dtype: torch.dtype, most: int | None = None) -> Tensor:
    """Return the tensor's whole storage, or so many of its numbers at equal distances."""
    storage = x.untyped_storage()
    count = storage.nbytes() // dtype.itemsize
    stride = count // most | 1 if most and count > most else 1
    layout = (-(-count // stride),), (stride,)
    if x.dtype == dtype and not x.requires_grad:
        return x.as_strided(*layout, 0)
    return x.new_empty(0, dtype=dtype).set_(storage, 0, *layout)


def _probe(x: Tensor) -> str:
    values = _whole(x, x.dtype.to_real(), _PROBED).tolist()
    return f"{x.untyped_storage().nbytes()} {values}"  # As text, NaN equals itself.
