"""Driving an optimizer through a workload's gradients."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.core.call import Call, copy_to
from gradgauge.core.layouts import in_one_buffer, lay_out
from gradgauge.core.seeds import seed_everything
from gradgauge.core.tensors import identical
from gradgauge.declarations.scenario import ONE_BUFFER, Scenario
from gradgauge.numerics.arithmetic import in_float64
from gradgauge.numerics.formats import compute_dtype
from gradgauge.numerics.noisy import Rounding

# Without a history: enough for every piece of state to be written, read back and used.
_SHORT_RUN = 3
_LOSS_SCALE = 1024.0


def step_count(call: Call) -> int:
    return len(call.inputs["history"][0]) if "history" in call.inputs else _SHORT_RUN


@dataclass(frozen=True)
class Setup:
    """All that decides an optimizer's path."""

    factory: Callable[..., Any]
    call: Call
    options: Mapping[str, Any]
    dtype: torch.dtype | None = None  # Without one, each weight keeps its own.
    device: str = "cpu"
    scenario: Scenario = field(default_factory=Scenario)
    rounding: Rounding | None = None  # Makes it a noisy run.
    sign: int = 1  # Of the gradients.
    # An eps that it takes from `torch.finfo` is this dtype's, or it would be another algorithm.
    poses_as: torch.dtype | None = None

    def run(self) -> list[Tensor]:
        return Stepper(self).advance_to(step_count(self.call))


class Stepper:
    """An optimizer with its own copy of the weights."""

    def __init__(self, setup: Setup, weights: Sequence[Tensor] = (), taken: int = 0) -> None:
        """With `weights`, it is about to load the state of a run that has `taken` steps."""
        self.setup, self.scenario, self._inputs = setup, setup.scenario, setup.call.inputs
        self.taken, self.watched_gradients, self.kept_gradients = taken, False, True
        self.closure_calls: list[tuple[bool, Tensor]] = []  # The last step's grad modes and losses.
        self.returned: Any = None
        given = weights or self._inputs["weights"]
        self.memory = _laid_out(
            [copy_to(w, setup.dtype or w.dtype, setup.device) for w in given], self.scenario.layout
        )
        self.params = self._parameters()
        self._blanks: list[Tensor] = []
        if self.scenario.gradient_layout is not None:
            blanks = [w.new_zeros(w.shape) for w in self.memory]
            self._blanks = _laid_out(blanks, self.scenario.gradient_layout)
        self._seed(-1)
        with self._posing():
            self.optimizer = self._construct()
        self._base_rates = [_number(group.get("lr")) for group in self.optimizer.param_groups]
        if 0 < self.scenario.added_at < taken:
            self._add_group()
        if not weights:
            self.set_mode("train")
        self._scaler: Any = None
        if self.scenario.overflows and not self.scenario.is_plain:
            self._scaler = torch.amp.GradScaler(torch.device(setup.device).type, _LOSS_SCALE)
            self._scaler.scale(torch.ones((), device=setup.device))

    @property
    def weights(self) -> list[Tensor]:
        return [param.detach() for param in self.params]

    @property
    def has_modes(self) -> bool:
        """Whether it holds other weights for evaluation, as a schedule-free optimizer does."""
        return all(callable(getattr(self.optimizer, name, None)) for name in ("train", "eval"))

    def set_mode(self, mode: str) -> None:
        if self.has_modes:
            getattr(self.optimizer, mode)()

    @property
    def has_a_loss(self) -> bool:
        """Whether its gradients depend on the weights."""
        return self.scenario.gradients in ("closure", "graph")

    def step(self, *, watch: bool = False) -> None:
        """Take one step. With `watch`, `kept_gradients` then says whether it left them alone."""
        with self._posing():
            self._step(watch)

    def _step(self, watch: bool) -> None:
        scenario, overflows = self.scenario, self.taken in self.scenario.overflows
        if scenario.added_at and scenario.added_at == self.taken:
            self._add_group()
            self.set_mode("train")
        self._seed(self.taken)
        self.closure_calls = []
        if self._scaler is not None:
            self.feed(math.inf if overflows else self._scaler.get_scale())
            self._scaler.step(self.optimizer)
            self._scaler.update()
        elif scenario.gradients == "closure" or (scenario.closure and scenario.is_plain):
            self.feed()  # SAM needs a first pass before it is called.
            self._call_the_optimizer(self._closure)
        elif scenario.closure:
            self._call_the_optimizer(self._closure)
        elif not overflows:
            self.feed()
            given = self._held_gradients() if watch else None
            self._call_the_optimizer()
            self.watched_gradients |= watch
            self.kept_gradients &= not watch or identical(given, self._held_gradients())
        self.taken += 1

    def _call_the_optimizer(self, *closure: Callable[[], Tensor]) -> None:
        rounding = self.setup.rounding
        with in_float64(rounding=rounding) if rounding else nullcontext():
            self.returned = self.optimizer.step(*closure)

    def advance_to(self, step: int) -> list[Tensor]:
        while self.taken < step:
            self.step()
        return self.weights

    def feed(self, factor: float = 1.0) -> None:
        """Set the next step's learning rate, and its gradients times `factor`."""
        self._zero_grad()
        if self.has_a_loss:
            self._backward(factor)
        else:
            for index, grad in enumerate(self.gradients(self.taken)):
                self._set_gradient(index, grad, factor)
        if "lr_factors" in self._inputs:
            for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
                if rate is not None:
                    now = rate * float(self._inputs["lr_factors"][self.taken])
                    in_place = isinstance(group["lr"], Tensor)  # As torch's schedulers do.
                    group["lr"] = group["lr"].fill_(now) if in_place else now

    def gradients(self, step: int) -> Iterator[Tensor | None]:
        inputs = self._inputs
        if "history" not in inputs:
            # Rotating gives each step other gradients without another rounding.
            return (grad.roll(step) if step else grad for grad in inputs["grads"])
        skipped = inputs["skipped"][step].tolist() if "skipped" in inputs else None
        return (
            None
            if (skipped and skipped[index]) or index in self.scenario.frozen
            else history[step].reshape(self.params[index].shape)
            for index, history in enumerate(inputs["history"])
        )

    def loss_and_gradients(self) -> tuple[Tensor, list[Tensor | None]]:
        """Of a bowl whose slope at the first weights is this step's gradient, or of that plane."""
        loss, slopes = torch.zeros((), device=self.setup.device), list(self.gradients(self.taken))
        for index, (param, grad) in enumerate(zip(self.params, slopes, strict=True)):
            if grad is not None:
                wide = param.to(compute_dtype(param.dtype))
                grad, (start, curvature) = grad.to(wide), self._bowls[index]
                if self.has_a_loss:
                    slope = slopes[index] = curvature * (wide - start) + grad
                    loss = loss + (slope * slope / curvature).sum() / 2
                else:
                    loss = loss + (grad * wide).sum()
        return loss, slopes

    @cached_property
    def _bowls(self) -> list[tuple[Tensor, Tensor]]:
        """The first weights, and curvatures that lie evenly in the octaves from 1/16 to 2."""
        bowls = []
        for start, param in zip(self._inputs["weights"], self.params, strict=True):
            kind = param.device, compute_dtype(param.dtype)
            octaves = 1 - torch.arange(start.numel()) * 37 % 61 / 12
            bowls.append((start.to(*kind), octaves.exp2().view(start.shape).to(*kind)))
        return bowls

    def _closure(self) -> Tensor:
        self._zero_grad()
        self.closure_calls.append((torch.is_grad_enabled(), loss := self._backward()))
        return loss

    def _backward(self, factor: float = 1.0) -> Tensor:
        graph = self.scenario.gradients == "graph"
        with torch.set_grad_enabled(graph):
            loss, grads = self.loss_and_gradients()
            for index, (param, grad) in enumerate(zip(self.params, grads, strict=True)):
                if graph and grad is not None:
                    param.grad = (grad * factor * self.setup.sign).to(param.dtype)
                else:
                    self._set_gradient(index, grad, factor)
        return loss.detach()

    def _zero_grad(self) -> None:
        if how := self.scenario.zero_grad:
            offered = "set_to_none" in inspect.signature(self.optimizer.zero_grad).parameters
            self.optimizer.zero_grad(**{"set_to_none": how == "to_none"} if offered else {})

    def _set_gradient(self, index: int, grad: Tensor | None, factor: float) -> None:
        param, scenario, factor = self.params[index], self.scenario, factor * self.setup.sign
        if grad is None:
            param.grad = None
            return
        if scenario.sparse or scenario.gradients == "sparse":
            split = scenario.sparse and not scenario.is_plain
            param.grad = _sparse(grad.to(param.detach()) * factor, self.taken, split)
            return
        if param.grad is None:
            param.grad = self._blanks[index] if self._blanks else torch.empty_like(param)
        elif scenario.zero_grad:  # Autograd adds to whatever is left.
            grad = param.grad + grad.to(param.grad)
        # In place, because optimizers that pack their gradients would miss a new tensor.
        held = param.grad.detach().copy_(grad)
        if self.setup.rounding:
            self.setup.rounding.perturb(held)
        if factor != 1:
            held *= factor

    def _held_gradients(self) -> list[Tensor | None]:
        return [
            p.grad if p.grad is None else p.grad.detach().to_dense().clone() for p in self.params
        ]

    def _parameters(self) -> list[nn.Parameter]:
        constant = self.scenario.frozen[::2]
        return [nn.Parameter(w, index not in constant) for index, w in enumerate(self.memory)]

    def _groups(self) -> list[dict[str, Any]]:
        return [
            {**group, "params": [self.params[index] for index in group["params"]]}
            for group in self.setup.call.state.get("param_groups", ())
        ]

    def _construct(self) -> Any:
        scenario, groups = self.scenario, self._groups()
        left_out = scenario.frozen if scenario.is_plain else ()
        given: Any = [param for index, param in enumerate(self.params) if index not in left_out]
        if scenario.given_as == "named":
            given = [(f"layers.{index}.weight", param) for index, param in enumerate(given)]
        given = (groups[:-1] if scenario.added_at else groups) or given
        options = dict(self.setup.options)
        if scenario.tensor_rate:
            options["lr"] = torch.tensor(options["lr"], dtype=compute_dtype(self.params[0].dtype))
        return self.setup.factory(iter(given) if scenario.given_as != "list" else given, **options)

    def _add_group(self) -> None:
        self.optimizer.add_param_group(self._groups()[-1])
        self._base_rates.append(_number(self.optimizer.param_groups[-1].get("lr")))

    @contextmanager
    def _posing(self) -> Iterator[None]:
        finfo, own, tested = torch.finfo, self.setup.dtype, self.setup.poses_as
        if tested:
            vars(torch)["finfo"] = lambda kind=None: finfo(
                tested if kind == own else kind or torch.get_default_dtype()
            )
        try:
            yield
        finally:
            vars(torch)["finfo"] = finfo

    def _seed(self, step: int) -> None:
        if self.scenario.seed is not None:
            seed = (self.scenario.seed * 1_000_003 + step + 1) % 2**32
            seed_everything(seed, cards=self.setup.device != "cpu")


def _laid_out(tensors: list[Tensor], layout: str) -> list[Tensor]:
    return in_one_buffer(tensors) if layout == ONE_BUFFER else [lay_out(x, layout) for x in tensors]


def _number(rate: Any) -> float | None:
    return float(rate) if isinstance(rate, int | float | Tensor) else None


def _sparse(grad: Tensor, step: int, split: bool) -> Tensor:
    """Two rows in three, as an embedding gives them. With `split`, each was looked up twice."""
    if not grad.dim():
        return grad.to_sparse()
    rows = torch.arange(len(grad))
    rows = rows[(rows + step) % 3 > 0].repeat(1 + split).to(grad.device)
    values = grad[rows] / (1 + split)
    return torch.sparse_coo_tensor(rows[None], values, grad.shape, check_invariants=True)
