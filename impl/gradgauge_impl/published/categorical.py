"""Categorical distributions, the method of DI-engine."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gradgauge_impl._rows import Reduction, reduce_rows
from gradgauge_impl.categorical.distributions import Choice, Pd, present


class _ArgMax(Pd):
    logits: Tensor

    def mode(self, viz: bool = False) -> Choice:
        return present(self.logits.argmax(-1), viz, logits=self.logits)

    def noise_mode(self, viz: bool = False, generator: torch.Generator | None = None) -> Choice:
        logits = self.logits.detach()
        noise = torch.empty_like(logits).uniform_(generator=generator).log_().neg_().log_().neg_()
        noisy = logits + noise
        return present(noisy.argmax(-1), viz, logits=logits, noise=noise, noise_logits=noisy)


class CategoricalPd(_ArgMax):
    """All arithmetic, the noise too, is in the logits' dtype."""

    def __init__(self, logits: Tensor | None = None) -> None:
        if logits is not None:
            self.update_logits(logits)

    def update_logits(self, logits: Tensor) -> None:
        self.logits = logits

    def neglogp(self, actions: Tensor, reduction: Reduction = "mean") -> Tensor:
        rows = self.logits.reshape(-1, self.logits.shape[-1])
        values = functional.cross_entropy(rows, actions.reshape(-1), reduction="none")
        return reduce_rows(values.reshape(actions.shape), reduction)

    def entropy(self, reduction: Reduction = "mean") -> Tensor:
        shifted = self.logits - self.logits.detach().amax(-1, keepdim=True)
        weights = shifted.exp()
        total = weights.sum(-1, keepdim=True)
        return reduce_rows((weights / total * (total.log() - shifted)).sum(-1), reduction)

    def sample(self, viz: bool = False, generator: torch.Generator | None = None) -> Choice:
        probs = self.logits.detach().softmax(-1).reshape(-1, self.logits.shape[-1])
        drawn = torch.multinomial(probs, 1, generator=generator).reshape(self.logits.shape[:-1])
        return present(drawn, viz, logits=self.logits)


class CategoricalPdPytorch(_ArgMax, torch.distributions.Categorical):  # type: ignore[misc]
    """A thin layer over torch's distribution, which clamps small probabilities."""

    def __init__(self, probs: Tensor | None = None) -> None:
        if probs is not None:
            self.update_probs(probs)

    def update_logits(self, logits: Tensor) -> None:
        self.__dict__.clear()
        torch.distributions.Categorical.__init__(self, logits=logits)

    def update_probs(self, probs: Tensor) -> None:
        self.__dict__.clear()
        torch.distributions.Categorical.__init__(self, probs=probs)

    def neglogp(self, actions: Tensor, reduction: Reduction = "mean") -> Tensor:
        return reduce_rows(-self.log_prob(actions), reduction)  # type: ignore[no-untyped-call]

    def entropy(self, reduction: Reduction = None) -> Tensor:
        return reduce_rows(torch.distributions.Categorical.entropy(self), reduction)

    def sample(  # type: ignore[override]
        self,
        sample_shape: Sequence[int] = (),
        viz: bool = False,
        generator: torch.Generator | None = None,
    ) -> Choice:
        probs = self.probs.reshape(-1, self.probs.shape[-1])
        count = torch.Size(sample_shape).numel()
        drawn = torch.multinomial(probs, count, replacement=True, generator=generator)
        return present(drawn.T.reshape((*sample_shape, *self.batch_shape)), viz, logits=self.logits)
