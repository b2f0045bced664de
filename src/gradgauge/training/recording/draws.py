"""Giving two runs the same random numbers, whatever their devices and their batching.

A card draws other numbers than the CPU, so its draws are made on the CPU, by `devices.settled`.

That is not enough for dropout, since a stream that is cut into micro-batches or ranks reaches the
samples in another order. So a mask is not drawn from a stream. Each element is a hash of the step,
the dropout's number within the forward pass, the sample, and the element's coordinates within the
sample. A sample is known by a few of its input's values. Its mask is then the same in any batch, on
any rank, and with any amount of padding at its end.

Checkpointing restores the generator's state to get a mask again, and a checkpoint that fails to do
so is a fault that must still show. So each mask changes that state, and is repeated only for a
state that has been seen before. On the CPU the change is to a part of the state that no draw uses,
so that the number of dropout calls does not decide which batches the script draws.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradgauge.core.torch_internals import shift_initial_seed
from gradgauge.devices import is_card, name_of
from gradgauge.results.recordings import DIGEST_MODULUS, Point
from gradgauge.training.dispatching import Devices
from gradgauge.training.recording import sketches

_TOKENS_IN_A_KEY, _VALUES_IN_A_KEY = 4, 16
_SHIFT = 1 << 32


class Draws:
    """Its methods must run outside of dispatch modes."""

    def __init__(self, devices: Devices) -> None:
        self._devices, self._step = devices, 0
        self._seed: int | None = None  # The CPU generator's, before this step's masks.
        self._batch: Tensor | None = None
        self._samples: list[tuple[int, int]] = []  # Each one's key, and a hash of all of it.
        self._seen, self._masks = Counter[int](), dict[int, Tensor]()
        self._number = self._passes = 0

    @property
    def in_a_pass(self) -> bool:
        return self._batch is not None

    def begin_pass(self, batch: Tensor) -> None:
        self._batch, self._samples, self._number = batch, [], 0

    def end_pass(self) -> None:
        self._passes += 1
        self._batch, self._samples = None, []

    def restore_the_generator(self) -> None:
        """Undo the changes to the CPU's generator, unless the script has seeded it anew."""
        if self._seed is not None and not (moved := torch.initial_seed() - self._seed) % _SHIFT:
            shift_initial_seed(-moved)
        self._seed = None
        self._masks.clear()

    def next_step(self) -> None:
        self._step, self._passes = self._step + 1, 0
        self._seen.clear()

    def mask(self, like: Tensor, keep: float) -> tuple[Tensor, Point]:
        """Return a dropout mask on the CPU, and a point whose digest says whose mask it is."""
        state = self._take_state(like)
        named: Sequence[tuple[object, int]] = ()
        count, *shape = like.shape or (1,)
        if (rows := self._masks.get(state)) is None:
            self._number += 1
            named, stream = self._rows(count), (self._step, self._number)
            rows = torch.tensor([sketches.digest(key, stream) for key, _ in named], device="cpu")
            self._masks[state] = rows
        if count > len(rows):  # Heads or tokens have been folded into the batch.
            shape.insert(0, count // len(rows))
        identity = sum(sketches.digest(row, self._step, self._number, shape) for row in named)
        for axis, length in enumerate(shape):
            rows = rows[..., None] + sketches.keys(length, axis)
        mask = (sketches.scrambled(rows.clone()) >> 1) < int((keep - 0.5) * 2.0**63)
        facts = {"p": 1 - keep, "inside": 1.0}
        point = Point("draw", f"dropout {self._number}", facts=facts)
        return mask.view(like.shape), replace(point, digest=identity % DIGEST_MODULUS)

    def _take_state(self, like: Tensor) -> int:
        """Return a hash of the generator's state, and change that state."""
        device = self._devices.at(like.device)
        if device and is_card(name_of(like.device)):
            state = device.random_state()[-1]
            torch.rand(1, device=like.device)
        else:
            state = torch.get_rng_state()
            self._seed = torch.initial_seed() if self._seed is None else self._seed
            shift_initial_seed(_SHIFT)
        return sketches.digest(state, like.shape)

    def _rows(self, count: int) -> Sequence[tuple[object, int]]:
        """Name the samples along a mask's first axis, or else its rows."""
        batch = self._batch
        if batch is None or not batch.dim() or not batch.numel() or not count or count % len(batch):
            return [((self._passes, row), 0) for row in range(count)]
        if not self._samples:
            flat = batch.detach().reshape(len(batch), -1)
            if batch.is_floating_point():  # Rounded, so that it is the same in every dtype.
                flat = flat[:, :: flat.shape[1] // _VALUES_IN_A_KEY | 1].cpu().bfloat16()
            else:
                flat = flat[:, :_TOKENS_IN_A_KEY].cpu()
            for start, whole in zip(flat, sketches.digests_of_samples(batch), strict=True):
                self._seen[key := sketches.digest(start)] += 1
                self._samples.append((sketches.digest(key, self._seen[key]), whole))
        return self._samples
