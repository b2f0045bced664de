"""A workload's inputs, ready for any variant of its routine."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gradgauge.cases import Setting
from gradgauge.declarations.names import DTYPES
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Inputs, Workload
from gradgauge.devices import open_device
from gradgauge.grading.checks import WORST, Check
from gradgauge.grading.tensors import identical

RoutineT = TypeVar("RoutineT", bound=Routine, covariant=True)
_TIMES_THE_PEER = 4


@dataclass(frozen=True)
class Call:
    """A variant, prepared so that one unit of its work takes no arguments."""

    run: Callable[[], object]
    # Called outside the clock between batches of runs, to keep the numbers in a normal range.
    refresh: Callable[[], None] = lambda: None
    # The tensors that stay between runs.
    state: Callable[[], object] | None = None


class Trial(ABC, Generic[RoutineT]):
    _peer_checks: list[Check] | None = None

    def __init__(self, routine: RoutineT, workload: Workload, setting: Setting, seed: int) -> None:
        self.routine, self.workload, self.seed = routine, workload, seed
        self.options = workload.options
        self.dtype, self.device = DTYPES[setting.dtype], open_device(setting.device)
        self.device.activate()
        self.device.require_dtype(self.dtype)
        made = workload.make(torch.Generator().manual_seed(seed))
        self.inputs: Inputs = copy_inputs(made, self.dtype, "cpu")

    @abstractmethod
    def prepare(self, variant: Variant) -> Call:
        """A call on the variant's own copy of the inputs."""

    @abstractmethod
    def consult_oracle(self) -> None:
        """Work out the right answer, once for all variants."""

    @abstractmethod
    def forget_oracle(self) -> None:
        """Free the right answer's memory."""

    @abstractmethod
    def check(self, variant: Variant) -> list[Check]:
        """Run the variant afresh and compare it with the oracle."""

    @abstractmethod
    def check_thoroughly(self, variant: Variant) -> list[Check]:
        """`check`, and all else that can be asked of the variant on these inputs."""

    def verdict(self, variant: Variant, *, thorough: bool = False) -> list[Check]:
        """The checks, against the bound as the routine's `bound_from` peer widens it."""
        check = self.check_thoroughly if thorough else self.check
        if (peer := self.routine.bound_from) is None:
            return check(variant)
        if self._peer_checks is None:
            # A peer that cannot run here widens nothing, and has its own row to say why.
            with suppress(Exception):
                self._peer_checks = check(self.routine.variant(peer))
        room = {
            each.quantity: max(_TIMES_THE_PEER * each.bound_used, 1)
            for each in self._peer_checks or ()
            if each.bound_used < WORST
        }
        own = self._peer_checks if variant.name == peer and self._peer_checks else check(variant)
        return [
            each
            if each.bound_used == WORST
            else replace(each, bound_used=each.bound_used / room.get(each.quantity, 1))
            for each in own
        ]

    def describe_inputs(self) -> dict[str, Any]:
        """Their size, the options, and a checksum that shows whether two runs had the same bits."""
        tensors = [leaf for leaf in tree_leaves(self.inputs) if isinstance(leaf, Tensor)]
        checksum = 0
        for tensor in tensors:
            flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
        return {
            "elements": sum(tensor.numel() for tensor in tensors),
            "options": ", ".join(f"{name}={value!r}" for name, value in self.options.items()),
            "checksum": f"{checksum:08x}",
        }

    def device_inputs(self) -> Inputs:
        return copy_inputs(self.inputs, self.dtype, self.device.place)

    def oracle_inputs(self) -> Inputs:
        return copy_inputs(self.inputs, torch.float64, "cpu")

    def _check_inputs_kept(self, used: Inputs) -> Check:
        changed = [name for name in used if not identical(used[name], self.inputs[name])]
        return Check.that("inputs", not changed, f"{' and '.join(changed)} was overwritten")


def copy_inputs(inputs: Inputs, dtype: torch.dtype, device: str) -> Inputs:
    copies: Inputs = tree_map_only(Tensor, lambda tensor: copy_to(tensor, dtype, device), inputs)
    return copies


def copy_to(tensor: Tensor, dtype: torch.dtype, device: str) -> Tensor:
    """A copy with the same strides. Integers and masks keep their dtype."""
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    # Cast on the CPU, so that every device gets the same bits and none needs float64.
    source = tensor.detach().cpu()
    source = source.contiguous() if 0 in source.stride() else source
    copy = torch.empty_strided(source.shape, source.stride(), dtype=dtype, device=device)
    return copy.copy_(source if device == "cpu" else source.to(dtype))
