"""Checking that the loss, the gradients and the weights are finite, whatever has made them.

Judging operations finds a NaN only if a watched operation makes it. One that comes with a batch or
a checkpoint, or from a kernel that torch's dispatcher never sees, is merely handed on. So these
three are also tested themselves, around each backward pass and each optimizer step. They fail only
if no operation has been blamed, and the failure says where the value came in.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradgauge.core.snapshots import is_plain
from gradgauge.core.torch_internals import in_a_transform, inner_tensors, without_modes
from gradgauge.subjects.operator.finiteness import level
from gradgauge.training.non_finite import UNSEEN, NonFinite
from gradgauge.training.sites import ACCUMULATING, Site, Sites


class TrainingState:
    def __init__(self, sites: Sites, tracker: NonFinite) -> None:
        self._sites, self._tracker = sites, tracker
        self.first = 1  # The first step that is watched.
        self.unseen = UNSEEN  # Where a value comes from that no watched operation has made.
        # For each weight, how many elements were -inf when it was first seen. Those are a mask.
        self._masked: Any = WeakIdKeyDictionary()

    def note_weights(self, weights: Iterable[Tensor]) -> None:
        """Remember these weights, so that they are checked from now on."""
        for weight in (each for each in weights if each not in self._masked):
            with without_modes():
                if parts := _readable(weight):
                    self._masked[weight] = sum(map(_count_masked, parts))

    def around_backward(self, roots: Iterable[Any], run: Callable[[], Any]) -> Any:
        """Check the loss, run the backward pass, and check the gradients that it has made."""
        roots = [x for x in roots if isinstance(x, Tensor)]
        site = self._sites.here(stepping=False)
        for loss in _not_finite(x for x in roots if x.numel() == 1):
            self.blame_loss(loss, site)
        leaves = list(_leaves(roots))
        returned = run()
        site = site._replace(phase="backward")
        if returned:  # As from torch.autograd.grad, which accumulates nothing.
            for gradient in _not_finite(returned):
                self._tracker.blame("gradient", gradient, site, f"It comes from {self.unseen}")
        else:
            self.check_gradients(leaves, site)
        return returned

    def blame_loss(self, loss: Tensor, site: Site) -> None:
        """Fail a loss that is not finite, unless a weight is the cause."""
        self.check_weights(site)
        self._tracker.blame("loss", loss, site, f"It comes from {self.unseen}")

    def check_gradients(self, weights: Iterable[Tensor], site: Site) -> None:
        """Fail the first of these weights' gradients that is not finite."""
        for weight in weights:
            for gradient in _not_finite([weight.grad]):
                place = site._replace(module=self._sites.owner([weight]))
                self._tracker.blame("gradient", gradient, place, f"It comes from {self.unseen}")

    def check_weights(self, site: Site, optimizer: Any = None) -> None:
        """Fail the first weight that is not finite. `optimizer` is one that has just stepped."""
        origin = f"It came with a checkpoint or the initial weights, or from {UNSEEN}"
        if self.first > 1:
            origin = (
                f"It came in before step {self.first}, the first that is watched. Watch earlier "
                "--steps"
            )
        if optimizer is not None:
            origin = f"It comes from the step of {type(optimizer).__name__}, in {UNSEEN}"
        for weight, masked in list(self._masked.items()):
            parts = _not_finite([weight])
            with without_modes():
                count = sum(int((~x.isfinite()).sum()) for x in parts)
                is_a_mask = count == sum(map(_count_masked, parts)) <= masked
            for part in () if is_a_mask else parts:
                place = site._replace(module=self._sites.owner([weight]))
                self._tracker.blame("weight", part, place, origin)


def _not_finite(values: Iterable[Any]) -> list[Tensor]:
    with without_modes():
        return [x for value in values for x in _readable(value) if level(x)]


def _readable(value: Any) -> list[Tensor]:
    if not isinstance(value, Tensor) or in_a_transform():
        return []
    parts = (x.detach() for x in inner_tensors(value) if is_plain(x) and not x.is_meta)
    # Sharded training frees a weight's memory between its uses.
    return [x for x in parts if x.untyped_storage().nbytes()]


def _count_masked(x: Tensor) -> int:
    return int(x.isneginf().sum()) if x.is_floating_point() and level(x) else 0


def _leaves(roots: list[Tensor]) -> Iterator[Tensor]:
    waiting: list[Any] = [x.grad_fn for x in roots]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if node.name() == ACCUMULATING:
                yield node.variable
