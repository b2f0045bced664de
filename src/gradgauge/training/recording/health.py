"""What one run shows by itself: weights that stand still, and values that its dtype loses."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from gradgauge.core.tensors import ratio
from gradgauge.numerics.formats import typical_rounding
from gradgauge.results.health import Health
from gradgauge.training.recording import sketches


class Examiner:
    """Shares are estimated from a sample of each tensor, and weighted by the tensor's size."""

    def __init__(self) -> None:
        self.with_gradient, self.moved = set[str](), set[str]()
        self._updates = self._lost = 0.0
        self._values, self._underflowing = Counter[str](), Counter[str]()
        self._float16 = False

    def of_gradient(self, name: str, exact: Tensor, work: str) -> None:
        """Take the twin's gradient as the backward pass has it, with the scale of the loss."""
        some = sketches.sample(exact)
        weight = exact.numel() // max(len(some), 1)
        # Far below its neighbours, a value is lost in any sum that it enters.
        some = some[some.abs() > typical_rounding(torch.float16) * some.abs().mean()]
        self._values[name] += weight * len(some)
        self._underflowing[name] += weight * int((some.half() == 0).sum())
        self._float16 |= work == "float16"

    def of_update(self, elements: int, exact: Tensor, real: Tensor) -> None:
        """Take the same sample of the twin's update and of the real one."""
        weight = elements / max(len(exact), 1)
        self._updates += weight * int((exact != 0).sum())
        self._lost += weight * int(((exact != 0) & (real == 0)).sum())

    def health(self, parameters: Mapping[str, Tensor]) -> Health:
        trainable = [name for name, x in parameters.items() if x.requires_grad]
        still = [name for name in trainable if name not in self.moved]
        shares = {name: ratio(n, self._values[name]) for name, n in self._underflowing.items() if n}
        return Health(
            [name for name in trainable if name not in self.with_gradient],
            [name for name in still if name in self.with_gradient],
            len(parameters) - len(trainable),
            ratio(self._lost, self._updates),
            ratio(self._underflowing.total(), self._values.total()),
            max(shares, key=shares.__getitem__, default=""),
            self._float16,
        )
