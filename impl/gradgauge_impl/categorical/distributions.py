"""The distribution classes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Categorical, register_kl

from gradgauge_impl._arguments import check_class_scores, checked_labels
from gradgauge_impl._backend import Backend, Form, check_backend, choose
from gradgauge_impl._precision import as_loss, widen
from gradgauge_impl._rows import IGNORE_INDEX, Labels, Reduction, reduce_rows
from gradgauge_impl._torch_internals import any_true
from gradgauge_impl.categorical import drawing, fused, information

Choice = Tensor | tuple[Tensor, dict[str, NDArray[Any]]]
_IGNORE_NOTHING = 2**63 - 1


class Pd(ABC):
    """A probability distribution over actions.

    With `viz=True` a choice comes with a dict of NumPy arrays that show how it was made.
    """

    @abstractmethod
    def neglogp(self, actions: Tensor, reduction: Reduction = "mean") -> Tensor:
        """-log p(action)."""

    @abstractmethod
    def entropy(self, reduction: Reduction = "mean") -> Tensor:
        """The entropy in nats."""

    @abstractmethod
    def mode(self, viz: bool = False) -> Choice:
        """The likeliest action."""

    @abstractmethod
    def noise_mode(self, viz: bool = False, generator: torch.Generator | None = None) -> Choice:
        """The likeliest action after adding Gumbel noise to the logits."""

    @abstractmethod
    def sample(self, viz: bool = False, generator: torch.Generator | None = None) -> Choice:
        """A random action."""


class _Categorical(Pd):
    """What both classes do. Nothing derived is stored, so nothing can outlive an update."""

    backend: Backend

    @abstractmethod
    def _given(self) -> Tensor | None:
        """The tensor of the last update."""

    def _source(self) -> Tensor:
        given = self._given()
        if given is None:
            raise ValueError(f"this {type(self).__name__} has no logits yet; call update_logits")
        return given

    def _logits(self) -> Tensor:
        return self._source()

    def _wide_logits(self) -> Tensor:
        return widen(self._logits())

    def _form(self, method: str, *others: Tensor) -> Form:
        return choose(method, self.backend, self._source(), *others)

    def neglogp(
        self, actions: Tensor, reduction: Reduction = "mean", *, ignore_index: int = IGNORE_INDEX
    ) -> Tensor:
        """-log p(action). A row whose action is `ignore_index` gives 0, and no mean counts it."""
        labels = checked_labels("actions", actions, self._source(), ignore_index)
        values = fused.neglogp(self._form("neglogp", actions), self._logits(), labels)
        return as_loss(reduce_rows(values, reduction, labels), self._source().dtype)

    def entropy(self, reduction: Reduction = "mean") -> Tensor:
        values = fused.entropy(self._form("entropy"), self._logits())
        return as_loss(reduce_rows(values, reduction), self._source().dtype)

    def mode(self, viz: bool = False) -> Choice:
        logits = self._logits().detach()
        chosen = (
            fused.mode(logits) if self._form("mode") == "fused" else drawing.mode(widen(logits))
        )
        return present(chosen, viz, logits=logits)

    def noise_mode(self, viz: bool = False, generator: torch.Generator | None = None) -> Choice:
        if self._form("noise_mode") == "fused":
            logits = self._logits().detach()
            drawn, noise = fused.noise_mode(logits, generator, viz)
        else:
            logits = self._wide_logits().detach()
            drawn, logs = drawing.noise_mode(logits, generator)
            noise = logs.neg_().log_().neg_() if viz else logs
        if not viz:
            return drawn
        return present(drawn, viz, logits=logits, noise=noise, noise_logits=logits + noise)

    def _sample(self, shape: Sequence[int], viz: bool, generator: torch.Generator | None) -> Choice:
        logits = self._logits().detach()
        if self._form("sample") == "fused":
            drawn = fused.sample(logits, torch.Size(shape), generator)
        else:
            drawn = drawing.sample(widen(logits), torch.Size(shape), generator)
        return present(drawn, viz, logits=logits)


class CategoricalPd(_Categorical):
    """softmax(logits) over the last axis.

    An action masked with -inf adds nothing to the entropy, gets gradient 0 and is never drawn. A
    row with every action masked gives NaN, or the index -1.

    >>> distribution = CategoricalPd(torch.tensor([0.0, 0.0, -torch.inf]))
    >>> distribution.entropy()
    tensor(0.6931)
    """

    def __init__(self, logits: Tensor | None = None, *, backend: Backend = "auto") -> None:
        check_backend(backend)
        self.backend = backend
        self.logits: Tensor | None = None
        if logits is not None:
            self.update_logits(logits)

    def update_logits(self, logits: Tensor) -> None:
        check_class_scores("logits", logits)
        self.logits = logits

    def sample(self, viz: bool = False, generator: torch.Generator | None = None) -> Choice:
        return self._sample((), viz, generator)

    def _given(self) -> Tensor | None:
        return self.logits


class CategoricalPdPytorch(_Categorical, Categorical):  # type: ignore[misc]
    """The same distribution as a `torch.distributions.Categorical` that can be updated.

    Small probabilities are not clamped, and `mode` is a method where torch has a property.

    >>> distribution = CategoricalPdPytorch(torch.tensor([1.0, 1e-30]))
    >>> distribution.neglogp(torch.tensor(1))
    tensor(69.0776)
    """

    def __init__(self, probs: Tensor | None = None, *, backend: Backend = "auto") -> None:
        check_backend(backend)
        torch.distributions.Distribution.__init__(self, validate_args=False)
        self.backend = backend
        self._parameter: Tensor | None = None
        self._holds_probs = False
        if probs is not None:
            self.update_probs(probs)

    def update_logits(self, logits: Tensor) -> None:
        check_class_scores("logits", logits)
        self._hold(logits, holds_probs=False)

    def update_probs(self, probs: Tensor) -> None:
        """Set the probabilities, which need not sum to 1."""
        check_class_scores("probs", probs)
        # On another device the check would wait for it; there such a row gives NaN or -1.
        if probs.is_cpu and any_true(probs < 0):
            raise ValueError("probs must not be negative; pass logits to update_logits")
        self._hold(probs, holds_probs=True)

    @property
    def logits(self) -> Tensor:
        return information.log_softmax(self._wide_logits()).to(self._source().dtype)

    @property
    def probs(self) -> Tensor:
        source = self._source()
        wide = widen(source)
        weights = wide if self._holds_probs else (wide - information.row_maximum(wide)).exp()
        return (weights / weights.sum(-1, keepdim=True)).to(source.dtype)

    def entropy(self, reduction: Reduction = None) -> Tensor:
        return super().entropy(reduction)

    def sample(  # type: ignore[override]
        self,
        sample_shape: Sequence[int] = (),
        viz: bool = False,
        generator: torch.Generator | None = None,
    ) -> Choice:
        if not isinstance(sample_shape, Sequence):
            raise ValueError(f"sample_shape must be a sequence of sizes, got {sample_shape!r}")
        return self._sample(sample_shape, viz, generator)

    def log_prob(self, value: Tensor) -> Tensor:
        logits = self._logits()
        actions = value.expand(torch.broadcast_shapes(value.shape, logits.shape[:-1]))
        if value.is_floating_point() and value.is_cpu and any_true(value % 1 != 0):
            raise ValueError("value must hold whole class indices")
        if actions.shape == logits.shape[:-1]:
            return -self.neglogp(actions.long(), None, ignore_index=_IGNORE_NOTHING)
        values = information.neglogp(logits, Labels(actions, _IGNORE_NOTHING))
        return -as_loss(values, self._source().dtype)

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        expanded = _instance or type(self)(backend=self.backend)
        expanded._hold(self._source().expand(*batch_shape, -1), holds_probs=self._holds_probs)
        return expanded

    def __repr__(self) -> str:
        shape = None if self._parameter is None else tuple(self._parameter.shape)
        return f"{type(self).__name__}({'probs' if self._holds_probs else 'logits'}: {shape})"

    def _hold(self, parameter: Tensor, *, holds_probs: bool) -> None:
        self._parameter, self._holds_probs = parameter, holds_probs
        # What torch's own methods read.
        self._param = parameter
        self._num_events = parameter.shape[-1]
        self._batch_shape = parameter.shape[:-1]

    def _given(self) -> Tensor | None:
        return self._parameter

    def _logits(self) -> Tensor:
        if not self._holds_probs:
            return self._source()
        wide = widen(self._source())
        impossible = wide == 0  # Keep log away from these, or their gradient would be 0 * inf.
        return wide.masked_fill(impossible, 1).log().masked_fill(impossible, -math.inf)


def _kl_divergence(first: Categorical, second: Categorical) -> Tensor:
    # torch's own rule needs the finite logits that its clamping gives a probability of 0.
    values = information.kl_divergence(_log_probabilities(first), _log_probabilities(second))
    return as_loss(values, torch.promote_types(first._param.dtype, second._param.dtype))


register_kl(CategoricalPdPytorch, CategoricalPdPytorch)(_kl_divergence)
register_kl(CategoricalPdPytorch, Categorical)(_kl_divergence)
register_kl(Categorical, CategoricalPdPytorch)(_kl_divergence)


def _log_probabilities(distribution: Categorical) -> Tensor:
    if isinstance(distribution, CategoricalPdPytorch):
        return information.log_softmax(distribution._wide_logits())
    return widen(distribution.logits).masked_fill(distribution.probs == 0, -math.inf)


def present(choice: Tensor, viz: bool, **tensors: Tensor) -> Choice:
    if not viz:
        return choice
    return choice, {name: widen(value).numpy(force=True).copy() for name, value in tensors.items()}
