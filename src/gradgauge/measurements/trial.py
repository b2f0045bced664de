"""A workload's inputs, ready for any variant of its routine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradgauge.cases import Setting
from gradgauge.declarations.names import DTYPES
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Inputs, Workload
from gradgauge.grading.checks import Check
from gradgauge.grading.tensors import identical

RoutineT = TypeVar("RoutineT", bound=Routine, covariant=True)


@dataclass(frozen=True)
class Call:
    """A variant, prepared so that one unit of its work takes no arguments."""

    run: Callable[[], object]
    # Called outside the clock between batches of runs, to keep the numbers in a normal range.
    refresh: Callable[[], None] = lambda: None
    # The tensors that stay between runs.
    state: Callable[[], object] | None = None


class Trial(ABC, Generic[RoutineT]):
    def __init__(self, routine: RoutineT, workload: Workload, setting: Setting, seed: int) -> None:
        self.routine, self.workload, self.seed = routine, workload, seed
        self.options = workload.options
        self.dtype, self.device = DTYPES[setting.dtype], setting.device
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

    def device_inputs(self) -> Inputs:
        return copy_inputs(self.inputs, self.dtype, self.device)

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
    source = tensor.detach().contiguous() if 0 in tensor.stride() else tensor.detach()
    copy = torch.empty_strided(source.shape, source.stride(), dtype=dtype, device=device)
    return copy.copy_(source if device == "cpu" else source.to(dtype))
