"""Further optimizers, right and wrong, in the forms that people write them."""

import math
import time

import torch
from tests.own_code.sample_optimizers import Adam


class SkipsConvolutions(Adam):
    def active(self, group):
        return [p for p in super().active(group) if p.dim() < 4]


class Ascends(Adam):
    def move(self, p, update):
        p.add_(update)


class DefaultRate(Adam):
    def rate(self, group, t):
        return super().rate(self.defaults, t)


class OverwritesTheGroupsRates(Adam):
    def add_param_group(self, group):
        super().add_param_group(group | {"lr": self.defaults["lr"]})


class RateSharedOut(Adam):
    def rate(self, group, t):
        return super().rate(group, t) / len(self.param_groups)


class FirstGroupsDecay(Adam):
    def gradient(self, p, group):
        return super().gradient(p, self.param_groups[0])


class BlindToNewGroups(Adam):
    def __init__(self, params, lr=1e-3):
        super().__init__(params, lr)
        self.known = {id(p) for group in self.param_groups for p in group["params"]}

    def active(self, group):
        return [p for p in super().active(group) if id(p) in self.known]


class IgnoresOffset(Adam):
    def move(self, p, update):
        p.as_strided(p.shape, p.stride(), 0).sub_(update)


class Rebinds(Adam):
    def move(self, p, update):
        p.data = p.data - update


class FullLaunch(Adam):
    def active(self, group):
        return super().active(group)[:110]


class StopsAtAFrozenWeight(Adam):
    def active(self, group):
        params = group["params"]
        return params[: next((n for n, p in enumerate(params) if not p.requires_grad), None)] and (
            super().active(group)
        )


class CachedGradients(Adam):
    def gradient(self, p, group):
        held = vars(self).setdefault("held", {}).setdefault(p, p.grad)
        return held.add(p, alpha=group["weight_decay"])


class ScalesItsTensorRate(Adam):
    def rate(self, group, t):
        rate = group["lr"]
        rate /= 1 - group["betas"][0] ** t
        return rate


class DividesByTheRate(Adam):
    def rate(self, group, t):
        lr = torch.as_tensor(group["lr"], dtype=torch.float64)
        return super().rate(group, t) * lr / lr


class StepsOnOverflow(Adam):
    _step_supports_amp_scaling = True

    def gradient(self, p, group):
        return super().gradient(p, group).nan_to_num(0, 0, 0) / getattr(self, "grad_scale", 1)


class DropsTheLoss(Adam):
    def evaluate(self, closure):
        super().evaluate(closure)


class UnsavedCounter(Adam):
    def rate(self, group, t):
        self.last = t if t == 1 else getattr(self, "last", 0) + 1
        return super().rate(group, min(self.last, t))


class FlagsThatClash(torch.optim.Adam):
    def __init__(self, params, lr=1e-3, weight_decay=0.0, amsgrad=False, maximize=False):
        amsgrad = amsgrad and not maximize
        super().__init__(params, lr, (0.9, 0.999), 1e-8, weight_decay, amsgrad, maximize=maximize)


class WrongKernel(Adam):
    def __init__(self, params, lr=1e-3, foreach=False):
        super().__init__(params, lr, eps=1e-5 if foreach else 1e-8)


class KernelSkipsHalves(torch.optim.SGD):
    def __init__(self, params, lr=1e-3, foreach=False):
        super().__init__(params, lr, foreach=foreach)

    def step(self):
        group = self.param_groups[0]
        if not (group["foreach"] and group["params"][0].dtype == torch.bfloat16):
            super().step()


class NormalisesEachShard(Adam):
    def gradient(self, p, group):
        local = p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad
        return p.grad / (1e-12 + float(local.norm()))

    def move(self, p, update):
        p.sub_(update + 1e-3 * self.gradient(p, None))


class Float32Corrections(Adam):
    """Right, as a kernel that gets its options as floats computes them."""

    def rate(self, group, t):
        second = group["betas"][1]
        coarse = float(1 - torch.tensor(second, dtype=torch.float32) ** t)
        return super().rate(group, t) * math.sqrt(coarse / (1 - second**t))


class ClipsGlobally(Adam):
    """Right. Its groups affect each other."""

    def gradient(self, p, group):
        every = [q.grad.norm() for each in self.param_groups for q in self.active(each)]
        return super().gradient(p, group) / (1 + math.hypot(*map(float, every)))


class SlowerForVectors(Adam):
    """Right: the vectors' rate keeps its first ratio to the group's."""

    def __init__(self, params, lr=1e-3, vector_lr=1e-4):
        super().__init__(params, lr=lr)
        self.ratio = vector_lr / lr

    def move(self, p, update):
        super().move(p, update * (self.ratio if p.dim() == 1 else 1))


class OnlySmallWeights(Adam):
    def move(self, p, update):
        super().move(p, update * (p.abs() < 1e-3))


class InverseRoot(torch.optim.SGD):
    """Right, with singular values near zero and a product in bfloat16."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                g = p.grad.reshape(len(p), -1)
                u, s, vh = torch.linalg.svd(g @ g.T + 1e-6 * torch.eye(len(g)))
                root = ((u * s**-0.5) @ vh).bfloat16()
                p.sub_(group["lr"] * (root @ g.bfloat16()).view(p.shape))


class Stochastic(Adam):
    bits = 16

    def noise(self, like):
        return torch.randint_like(like, 1 << self.bits)

    def move(self, p, update):
        if p.dtype != torch.bfloat16:
            return p.sub_(update)
        exact = (p.float() - update).view(torch.int32)
        return p.copy_(((exact + self.noise(exact)) & -(1 << 16)).view(torch.float32))


class OwnGenerator(Stochastic):
    def noise(self, like):
        generator = vars(self).setdefault("generator", torch.Generator().manual_seed(1))
        return torch.randint(1 << 16, like.shape, dtype=like.dtype, generator=generator)


class FewBits(Stochastic):
    bits = 14


class Truncates(Stochastic):
    bits = 0


class SameNoiseEachStep(Stochastic):
    def noise(self, like):
        generator = torch.Generator().manual_seed(1)
        return torch.randint(1 << 16, like.shape, dtype=like.dtype, generator=generator)


class Kahan(Adam):
    def move(self, p, update):
        carry = self.state[p].setdefault("carry", torch.zeros_like(p)).sub_(update)
        before = p.clone()
        carry.add_(before.sub_(p.add_(carry)))


class Rotated(torch.optim.Optimizer):
    """Adam in the eigenvectors of the first gradient, most of which rounding alone decides."""

    factor = 1.0

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": self.factor * lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                g, state = p.grad.reshape(len(p), -1), self.state[p]
                if not state:
                    state.update(basis=torch.linalg.eigh(g @ g.T)[1], v=torch.zeros_like(g))
                    continue
                turned = state["basis"].T @ g
                root = state["v"].lerp_(turned**2, 0.05).sqrt() + 1e-8
                p -= group["lr"] * (state["basis"] @ (turned / root)).view(p.shape)


class RotatedTooFast(Rotated):
    factor = 1.5


class Sharpness(torch.optim.Optimizer):
    """After Foret et al. 2021. It is called with gradients, and its closure makes a second pass."""

    def __init__(self, params, base_optimizer, rho=0.05, **options):
        super().__init__(params, {"rho": rho, **options})
        self.base = base_optimizer(self.param_groups, **options)
        self.param_groups, self.state = self.base.param_groups, self.base.state
        self.defaults |= self.base.defaults

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    @torch.no_grad()
    def step(self, closure):
        pairs = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        norm, before = math.hypot(*(float(p.grad.norm()) for _, p in pairs)), []
        for group, p in pairs:
            before.append(p.clone())
            p.add_(p.grad, alpha=group["rho"] / (norm + 1e-12))
        with torch.enable_grad():
            closure()
        for (_, p), old in zip(pairs, before, strict=True):
            p.copy_(old)
        self.base.step()


class Averaging(torch.optim.Optimizer):
    """Schedule-free SGD, after Defazio et al. 2024."""

    towards_average = 1 - 1 / 0.9

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "training": False})

    @torch.no_grad()
    def _switch(self, training, weight):
        for group in (g for g in self.param_groups if g["training"] != training):
            group["training"] = training
            for p in (p for p in group["params"] if self.state[p]):
                p.lerp_(self.state[p]["z"], weight)

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, self.towards_average)

    @torch.no_grad()
    def step(self):
        if not self.param_groups[0]["training"]:
            raise RuntimeError("call train() first")
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                z, state["k"] = state.setdefault("z", p.clone()), state.get("k", 0) + 1
                p.lerp_(z, 1 / state["k"]).sub_(group["lr"] * (0.1 + 0.9 / state["k"]) * p.grad)
                z.sub_(group["lr"] * p.grad)


class EvaluatesElsewhere(Averaging):
    towards_average = -0.5


class Slow:
    """A wrapper that keeps a copy of the weights outside of `state`."""

    def __init__(self, optimizer):
        self.inner, self.param_groups = optimizer, optimizer.param_groups
        self.copies = [p.detach().clone() for g in self.param_groups for p in g["params"]]

    def step(self):
        self.inner.step()


class Periodic(torch.optim.SGD):
    calls = 0

    def __init__(self, params, every=10):
        super().__init__(params)
        self.every = every

    def step(self):
        self.calls += 1
        if self.calls % self.every == 0:
            torch.empty(25_000_000)
        super().step()


class Sleepy(Periodic):
    def step(self):
        self.calls += 1
        time.sleep(0.1 * (self.calls % self.every == 0))


class OnlyFloat32(Adam):
    def move(self, p, update):
        if p.dtype != torch.float32:
            raise TypeError("the kernel takes float32")
        p.sub_(update)


class OnlyFloat32AndContiguous(OnlyFloat32):
    def move(self, p, update):
        super().move(p.contiguous(), update)


def sorted_by_rank(model, lr=1e-3):
    matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == m] for m in (1, 0))
    return Adam([{"params": matrices, "weight_decay": 0.1}, {"params": others}], lr)
