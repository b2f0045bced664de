"""Running a function's variants and its oracle in the way that a workload asks for."""

import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.errors import Refusal
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import map_tensors
from gradgauge.declarations.routine import FunctionRoutine
from gradgauge.declarations.variant import Variant, with_state
from gradgauge.declarations.workload import Calling, Workload
from gradgauge.devices import Device
from gradgauge.devices.settled import Settled
from gradgauge.numerics.arithmetic import Trace, in_float64, uncompiled
from gradgauge.numerics.formats import compute_dtype
from gradgauge.numerics.noisy import Rounding
from gradgauge.subjects.function.autodiff import Differentiator, Outcome, other_values

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class FunctionRuns:
    routine: FunctionRoutine
    workload: Workload
    call: Call
    dtype: torch.dtype
    device: Device
    random_seed: int
    chance: int = 0  # Changes the function's own random draws, and nothing else.

    @property
    def random(self) -> bool:
        example = self.routine.from_example
        return bool(example and example.random) or self.workload.calling.draws

    @cached_property
    def differentiated(self) -> set[str]:
        if (chosen := self.workload.calling.differentiated) is not None:
            return set(chosen)
        return {
            path
            for path, tensor in self.call.tensors().items()
            if tensor.requires_grad or {path, path.partition("[")[0]} & {*self.routine.gradients}
        }

    @cached_property
    def _settled(self) -> Settled:
        return Settled()

    @property
    def has_free_choices(self) -> bool:
        """Whether the oracle has drawn or ordered anything that a card would do in another way."""
        return self._settled.mattered

    def settling(self) -> AbstractContextManager[Any]:
        return self._settled if self.has_free_choices else nullcontext()

    def seed(self) -> None:
        self.device.seed(self.random_seed + self.chance)

    def bind(self, variant: Variant, call: Call | None = None, place: str = "") -> Differentiator:
        """Give the variant a fresh copy of the inputs, laid out in memory as the workload says."""
        calling = self.workload.calling
        call = calling.lay_out(self.shown(call or self.call).to(place or self.device.place))
        return self.differentiator(variant.load, call, calling)

    def shown(self, call: Call) -> Call:
        hidden = self.routine.hidden
        return call.replacing({name: x for name, x in call.inputs.items() if name not in hidden})

    def perform(self, variant: Variant) -> tuple[Differentiator, Outcome, list[Tensor]]:
        """Call the variant in the order that the workload asks for.

        Return the bound variant, its outcome, and the global random state from before that call.
        """
        bound, order = self.bind(variant), self.workload.calling.order
        if order == "refilled":
            bound.refill(self._other_values())
            self._distract(bound.run)
            bound.refill(self.call)
        self.seed()
        with self.settling():
            return self._perform(variant, bound)

    def _perform(
        self, variant: Variant, bound: Differentiator
    ) -> tuple[Differentiator, Outcome, list[Tensor]]:
        order = self.workload.calling.order
        random_state, outcome = self.device.random_state(), bound.forward()
        if order == "two_forwards":
            self._distract(self.bind(variant, self._other_values()).forward)
        if order == "backward_twice":
            return bound, _backward_twice(bound, outcome), random_state
        return bound, bound.backward(outcome), random_state

    def as_oracle(
        self,
        act: Callable[[Differentiator], Answer],
        call: Call | None = None,
        rounding: Rounding | None = None,
    ) -> Answer:
        """Run the oracle in float64, with the errors of `rounding` if that is given.

        It is called plainly, so that it cannot share a fault of layout or order.
        """
        oracle, example, call = self.routine.oracle, self.routine.from_example, call or self.call
        load = oracle.load if isinstance(oracle, Variant) else partial(with_state, oracle)
        calling = replace(self.workload.calling, upstream_layout="")
        bound = self.differentiator(load, call.to("cpu", torch.float64), calling)
        if rounding and example:
            bound.perturb = rounding.perturb
            arguments = Call(bound.call.inputs).tensors()
            for path, x in bound.call.tensors().items():
                if path in example.perturbed:  # A lone number is a constant, which stays wide.
                    dtype = None if x.dim() else compute_dtype(rounding.dtype)
                    is_a_buffer = not (x.requires_grad or path in arguments)
                    rounding.perturb(x, dtype, keeps_zeros=is_a_buffer)
        dtypes = self._random_dtypes(act, call) if self.random else ()
        self.seed()
        on_a_card = example and self.device.name != "cpu"
        with (
            self._settled if on_a_card else nullcontext(),
            in_float64(dtypes, rounding) if example else nullcontext(),
        ):
            return act(bound)

    def traced(
        self, act: Callable[[Differentiator], Answer], call: Call | None = None
    ) -> tuple[Answer, Trace]:
        """Run the oracle's code as written, in the tested dtype."""
        oracle = self.routine.oracle
        assert isinstance(oracle, Variant)
        bound = self.bind(oracle, call, "cpu")
        self.seed()
        with uncompiled(), self.settling(), Trace() as trace:
            return act(bound), trace

    def _random_dtypes(self, act: Callable[[Differentiator], Any], call: Call) -> list[torch.dtype]:
        """Return the dtype of each random draw, which does not depend on the inputs' values."""
        pairs = zip(call.tensors().values(), self.call.tensors().values(), strict=True)
        narrow = (x.detach().to(like.dtype).requires_grad_(x.requires_grad) for x, like in pairs)
        return self.traced(act, call.with_tensors(narrow))[1].random_dtypes

    def differentiator(
        self, load: Any, call: Call, calling: Calling, paths: Collection[str] | None = None
    ) -> Differentiator:
        """Bind a function to these very tensors. `paths` replace the differentiated ones."""
        options, in_place = self.workload.options, self.routine.in_place
        paths = self.differentiated if paths is None else paths
        return Differentiator(load, call, options, paths, in_place, self.random_seed, calling)

    def draws_like_the_oracle(self, variant: Variant) -> bool:
        """Tell whether a call leaves the random generators as the oracle's code does."""
        states = []
        for each in (variant, self.routine.oracle):
            assert isinstance(each, Variant)
            bound = self.bind(each)
            self.seed()
            before = self.device.random_state()
            with self.settling():
                bound.forward()
            states.append(self.device.random_state())
        # What a fused kernel draws from the card's own generator, the oracle cannot draw.
        return identical(*states) and identical(before[1:], states[-1][1:])

    def _other_values(self) -> Call:
        example = self.routine.from_example
        return (example.other if example else other_values)(self.call)

    def _distract(self, run: Callable[[], object]) -> None:
        """Make a call on other values.

        They need not lie in the function's domain, so it may raise.
        """
        with suppress(Exception):
            run()


def _backward_twice(bound: Differentiator, outcome: Outcome) -> Outcome:
    try:  # A compiled backward pass may reuse its saved tensors, and then refuses to keep them.
        first = bound.backward(outcome, retain_graph=True).gradients
        kept = map_tensors(Tensor.clone, first)
        bound.upstream.clear()
        second = bound.backward(outcome)
    except RuntimeError as error:
        if re.search("retain_graph|twice|second time|only once", str(error)):
            raise Refusal(str(error)).with_traceback(error.__traceback__) from None
        raise
    # Whichever of the two the second pass has spoilt is the one to compare with the oracle.
    return second if identical(first, kept) else Outcome(*outcome[:2], first)
