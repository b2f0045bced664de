"""What our optimizers share: batching, state in the compute dtype, and exact resuming."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from operator import is_
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from gradgauge_impl._arguments import check_floating
from gradgauge_impl._backend import Backend, check_backend, choose
from gradgauge_impl._boundary import check_storage, is_addressable, is_readable
from gradgauge_impl._precision import compute_dtype
from gradgauge_impl._torch_internals import disable_compiler, is_lazy
from gradgauge_impl.optim.batch import Batch, Plan, State, same_order
from gradgauge_impl.optim.shards import local_part, same_placements

Group = dict[str, Any]


class BatchedOptimizer(Optimizer, ABC):
    """An elementwise optimizer with a portable form and with kernels."""

    _routine: str  # Its name in the table of back ends.

    def __init__(self, params: ParamsT, defaults: Group, backend: Backend) -> None:
        check_backend(backend)
        self._check_options(defaults)
        self.backend = backend
        self._plans: dict[int, Plan] = {}
        super().__init__(params, defaults)

    @abstractmethod
    def _check_options(self, group: Group) -> None:
        """Raise a ValueError that names a bad option."""

    @abstractmethod
    def _buffer_names(self, group: Group, dtype: torch.dtype) -> tuple[str, ...]:
        """The state tensors that a step reads and writes."""

    @abstractmethod
    def _complete_state(self, param: Tensor, state: State, group: Group) -> None:
        """Add whatever `state` lacks for a step with the group's options."""

    @abstractmethod
    def _import_state(self, state: State) -> None:
        """Turn a copy of one parameter's saved state into live state, or raise a ValueError."""

    @abstractmethod
    def _update(self, batch: Batch, group: Group) -> None:
        """Take one step."""

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. Returns what the closure returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_groups()
        return loss

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of the state, keeping the float32 that torch would cast to half."""
        imported: dict[Tensor, State] = {}

        def set_state_aside(_: Optimizer, saved: StateDict) -> StateDict:
            imported.update(self._imported_states(saved))
            return {**saved, "state": {}}

        # As hooks, so that the user's own see the saved state before and the loaded one after.
        with (
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(imported), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "backend": self.backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}
        self.defaults.pop("differentiable", None)  # torch adds it; it is no option of ours.
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @disable_compiler
    @torch.no_grad()
    def _update_groups(self) -> None:
        # Batch every group first, so that a refusal leaves no step half taken.
        active = [_with_gradients(group["params"]) for group in self.param_groups]
        states = self._states_of(list(chain.from_iterable(params for params, _ in active)))
        work = [
            (self._batches(index, group, params, grads, list(islice(states, len(params)))), group)
            for index, (group, (params, grads)) in enumerate(
                zip(self.param_groups, active, strict=True)
            )
        ]
        for batches, group in work:
            for batch in batches:
                self._update(batch, group)
                if batch.kind.distributed:  # Only their local parts were written.
                    torch.autograd.graph.increment_version(batch.params)

    def _states_of(self, params: list[Tensor]) -> Iterator[State]:
        # A tensor hashes in Python, slowly, and the states are usually in this very order.
        in_order = len(params) == len(self.state) and all(map(is_, params, self.state))
        return iter(self.state.values() if in_order else [self.state[param] for param in params])

    def _batches(
        self,
        index: int,
        group: Group,
        params: list[Tensor],
        grads: list[Tensor],
        states: list[State],
    ) -> list[Batch]:
        names = partial(self._buffer_names, group)

        earlier = self._plans.get(index)
        if earlier and (batches := earlier.batches(params, grads, states, names)) is not None:
            return batches

        for param, grad, state in zip(params, grads, states, strict=True):
            _check_gradient(param, grad)
            check_storage("a weight", param)
            self._complete_state(param, state, group)
            for name in names(param.dtype):
                state[name] = _fitted(name, state[name], param)
        chosen = partial(choose, self._routine, self.backend)
        plan = self._plans[index] = Plan(params, grads, states, names, chosen, earlier)
        batches = plan.batches(params, grads, states, names)
        assert batches is not None
        return batches

    def _imported_states(self, saved: StateDict) -> Iterator[tuple[Tensor, State]]:
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        params = self._parameters()
        if len(keys) != len(params):
            raise ValueError(
                f"state_dict holds {len(keys)} parameters and the optimizer has {len(params)}"
            )
        for key, param in zip(keys, params, strict=True):
            if state := dict(saved["state"].get(key, {})):
                for name, value in state.items():
                    if name != "step" and isinstance(value, Tensor):
                        state[name] = _fitted(name, value.detach(), param).clone()
                self._import_state(state)
                yield param, state


def zeros_like_state(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=compute_dtype(param.dtype))


def require_saved(state: State, *names: str) -> None:
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"state_dict lacks {missing}; it was saved by another kind of optimizer")


def _with_gradients(params: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    grads = [grad for param in params if (grad := param.grad) is not None]
    if len(grads) < len(params):
        params = [param for param in params if param.grad is not None]
    return params, grads


def _check_gradient(param: Tensor, grad: Tensor) -> None:
    check_floating("a parameter", param)
    if grad.layout != torch.strided:
        raise SparseGradientError("sparse gradients are not supported")
    check_storage("a gradient", grad)
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"a parameter of shape {tuple(param.shape)} on {param.device} has a gradient of "
            f"shape {tuple(grad.shape)} on {grad.device}"
        )


def _fitted(name: str, buffer: Tensor, param: Tensor) -> Tensor:
    """The buffer on the parameter's device, in its compute dtype and its memory order."""
    if buffer.shape != param.shape:
        raise ValueError(
            f"state {name!r} has shape {tuple(buffer.shape)} but its parameter has "
            f"{tuple(param.shape)}"
        )
    check_storage(f"state {name!r}", buffer)
    dtype = compute_dtype(param.dtype)
    if (buffer.dtype, buffer.device) == (dtype, param.device) and same_placements(buffer, param):
        part, layout = local_part(buffer, param), local_part(param, param)
        usable = is_addressable(part) or not (is_lazy(part) or is_readable(layout))
        if usable and same_order(part, torch.empty_like(layout, device="meta")):
            return buffer
    return torch.empty_like(param, dtype=dtype).copy_(buffer)


class SparseGradientError(ValueError, RuntimeError):
    """Bad input, and the RuntimeError that code written for torch.optim catches."""
