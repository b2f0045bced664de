"""Two small trainings, each of which can run with any of several changes.

`python changes.py MODEL SEED CHANGE...` runs one. It knows nothing of gradgauge.
"""

import math
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_OF_BOTH = (
    "accumulated", "shuffled", "checkpointed", "reentrant", "fused_optimizer", "foreach",
    "two_optimizers", "loss_scaled", "grad_scaler", "grad_scaler+fused_optimizer", "autocast",
    "clipped_by_hand", "autocast+clipped_by_hand", "rate_in_float32", "wrapped", "evaluated",
    "zeroed", "master_weights", "unseen_optimizer",
)  # fmt: skip
# For each model, the changes that leave the formula as it is. A plus joins several.
HARMLESS = {
    "text": (*_OF_BOTH, "fused_attention", "accumulated+trimmed", "unseen_kernel"),
    "image": (*_OF_BOTH, "channels_last"),
}
# For each other change of the text model, the stage at which it parts and a part of the report.
DIFFERENT = {
    "other_seed": ("initial weights", "parameters differ"),
    "scaled_head": ("initial weights", "it is 2 times larger"),
    "other_batch": ("batch", "args[0]"),
    "shifted_labels": ("batch", "labels"),
    "scaled_embedding": ("module output", "the input of Text.blocks.0\n"),
    "norm_eps": ("module output", "the output of Text.blocks.0.norm"),
    "tanh_gelu": ("module output", "the input of Text.blocks.0.down"),
    "sees_the_future": ("module output", "the input of Text.blocks.1.up"),
    "more_dropout": ("module output", "p=0.2"),
    "in_eval_mode": ("module output", "Only a has dropout"),
    "accumulated+mean_of_means": ("loss", "the weight of each part"),
    "accumulated+trimmed+mean_of_means": ("loss", "the weight of each part"),
    "accumulated+not_divided": ("loss", "every gradient is 4 times larger"),
    "smoothed": ("loss", "changes.py"),
    "checkpointed+lost_state": ("gradient", "lost its random state"),
    "wrong_backward": ("gradient", "the gradient at the output of Text.blocks.1.up"),
    "detached": ("gradient", "Text.blocks.0"),
    "not_cleared": ("gradient", "zero_grad"),
    "left_out": ("gradient", "never moves"),
    "loss_scaled+not_unscaled": ("clipping or scaling", "1,024 times larger"),
    "clipped_lower": ("clipping or scaling", "at 0.05"),
    "clipped_by_value": ("clipping or scaling", "does not call clip_grad_norm_"),
    "early_schedule": ("rate", "one step ahead"),
    "no_schedule": ("rate", "never changes"),
    "other_rate": ("rate", "Step 1"),
    "other_eps": ("update", "eps is 1e-08 in a and 1e-06 in b"),
    "other_beta": ("update", "betas[1]"),
    "no_decay": ("update", "weight_decay"),
    "clamped": ("weights", "between two steps"),
}
Changes = Collection[str]


class _ScaledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return 1.01 * upstream


class _NumPyFunction(torch.autograd.Function):
    """Like a Triton kernel, it fills a tensor without torch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = torch.empty_like(x)
        result.numpy()[:] = 0.5 * x.detach().numpy()
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return 0.5 * upstream


_scaled: Callable[[Tensor], Tensor] = _ScaledFunction.apply
_in_numpy: Callable[[Tensor], Tensor] = _NumPyFunction.apply


class Block(nn.Module):
    def __init__(self, changes: Changes, is_last: bool) -> None:
        super().__init__()
        self.changes, self.is_last = changes, is_last
        self.norm = nn.LayerNorm(32, eps=1e-3 if "norm_eps" in changes else 1e-5)
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(64, 32)
        self.drop = nn.Dropout(0.2 if "more_dropout" in changes else 0.1)

    def forward(self, x: Tensor) -> Tensor:
        changes, p = self.changes, 0.1 * self.training
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if "fused_attention" in changes:
            mixed = functional.scaled_dot_product_attention(q, k, v, None, p, is_causal=True)
        else:
            first = 2 if self.is_last and "sees_the_future" in changes else 1
            future = torch.ones(x.shape[1], x.shape[1], device=x.device).triu(first) > 0
            weights = (q @ k.mT / math.sqrt(16)).masked_fill(future, -torch.inf).softmax(-1)
            mixed = functional.dropout(weights, p) @ v
        x = x + mixed.transpose(1, 2).flatten(2)
        h: Tensor = self.up(x)
        h = _scaled(h) if self.is_last and "wrong_backward" in changes else h
        h = functional.gelu(h, approximate="tanh" if "tanh_gelu" in changes else "none")
        h = self.drop(self.down(h))
        return x + (_in_numpy(h) if "unseen_kernel" in changes else 0.5 * h)


class Text(nn.Module):
    def __init__(self, changes: Changes) -> None:
        super().__init__()
        self.changes, self.embed, self.places = changes, nn.Embedding(99, 32), nn.Embedding(20, 32)
        self.blocks = nn.ModuleList([Block(changes, False), Block(changes, True)])
        self.head = nn.Linear(32, 99)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)[None]
        x = self.embed(tokens) + self.places(places)
        x = 1.0001 * x if "scaled_embedding" in self.changes else x
        for block in self.blocks:
            x = x.detach() if block.is_last and "detached" in self.changes else x
            x = _called(block, x, self.changes)
        return self.head(x).flatten(0, 1)  # type: ignore[no-any-return]


class Image(nn.Module):
    def __init__(self, changes: Changes) -> None:
        super().__init__()
        self.changes, self.stem = changes, nn.Conv2d(3, 16, 3, padding=1)
        self.body = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32),
            nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3), nn.ReLU(),
        )  # fmt: skip
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 36, 10))

    def forward(self, images: Tensor) -> Tensor:
        if "channels_last" in self.changes:
            images = images.contiguous(memory_format=torch.channels_last)
        return self.head(_called(self.body, self.stem(images).relu(), self.changes))  # type: ignore[no-any-return]


class Wrapper(nn.Module):
    """It has another name for everything, as a LightningModule has."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.network = torch.compile(model, backend="eager")

    def forward(self, inputs: Tensor) -> Any:
        return self.network(inputs)


class _UnseenAdamW(torch.optim.AdamW):
    """Like a fused kernel of another library, it writes to the weights without torch."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (first, second), rate = group["betas"], group["lr"]
            for x in group["params"]:
                weight, gradient, state = x.detach().numpy(), x.grad.numpy(), self.state[x]
                count = state["step"] = state.get("step", 0) + 1
                state["mean"] = first * state.get("mean", 0) + (1 - first) * gradient
                state["square"] = second * state.get("square", 0) + (1 - second) * gradient**2
                size = (state["square"] / (1 - second**count)) ** 0.5 + group["eps"]
                weight *= 1 - rate * group["weight_decay"]
                weight -= rate * state["mean"] / (1 - first**count) / size


def _called(module: nn.Module, x: Tensor, changes: Changes) -> Any:
    if not {"checkpointed", "reentrant"} & set(changes):
        return module(x)
    keeps = "lost_state" not in changes
    return checkpoint(module, x, use_reentrant="reentrant" in changes, preserve_rng_state=keeps)


def _batch(kind: str, changes: Changes) -> tuple[Tensor, Tensor]:
    torch.rand(int("other_batch" in changes))
    if kind == "image":
        inputs, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8, 1))
    else:
        tokens = torch.randint(1, 98, (8, 21))
        padding = torch.arange(20) >= torch.randint(6, 21, (8, 1))
        labels = tokens[:, :-1] if "shifted_labels" in changes else tokens[:, 1:]
        inputs, labels = tokens[:, :-1].masked_fill(padding, 98), labels.masked_fill(padding, -100)
    return (inputs.flip(0), labels.flip(0)) if "shuffled" in changes else (inputs, labels)


def _losses(model: nn.Module, inputs: Tensor, labels: Tensor, changes: Changes) -> Iterator[Tensor]:
    parts, ranks = 4 if "accumulated" in changes else 1, int(os.environ.get("WORLD_SIZE", 1))
    count = (labels >= 0).sum() / ranks / (parts if "not_divided" in changes else 1)
    inputs, labels = (x.chunk(ranks)[int(os.environ.get("RANK", 0))] for x in (inputs, labels))
    for x, y in zip(inputs.chunk(parts), labels.chunk(parts), strict=True):
        if "trimmed" in changes:  # Each micro-batch is padded only to its own longest row.
            x, y = (each[:, : int((y >= 0).sum(1).max())] for each in (x, y))
        dtype = torch.float16 if "float16" in changes else torch.bfloat16
        with torch.autocast("cpu", dtype) if "autocast" in changes else nullcontext():
            logits = model(x.bfloat16() if x.is_floating_point() and _is_narrow(changes) else x)
        total = functional.cross_entropy(
            logits.float(),
            y.flatten(),
            reduction="sum",
            label_smoothing=0.1 * ("smoothed" in changes),
        )
        yield total / (parts * (y >= 0).sum() if "mean_of_means" in changes else count)


def _is_narrow(changes: Changes) -> bool:
    return "bfloat16" in changes or "master_weights" in changes


def _optimizers(weights: list[Tensor], changes: Changes) -> list[torch.optim.Optimizer]:
    options: dict[str, Any] = {
        "lr": torch.tensor(1e-3) if "rate_in_float32" in changes else 1e-3,
        "betas": (0.9, 0.99 if "other_beta" in changes else 0.999),
        "eps": 1e-6 if "other_eps" in changes else 1e-8,
        "weight_decay": 0.0 if "no_decay" in changes else 0.01,
        "fused": "fused_optimizer" in changes,
        "foreach": "foreach" in changes,
    }
    if "other_rate" in changes:
        options["lr"] *= 1.00001
    kind = _UnseenAdamW if "unseen_optimizer" in changes else torch.optim.AdamW
    groups = [weights[:3], weights[3:]] if "two_optimizers" in changes else [weights]
    return [kind(group[int("left_out" in changes) :], **options) for group in groups]


def _clip(weights: list[Any], changes: Changes) -> None:
    if "clipped_by_hand" in changes:
        norm = math.hypot(*(x.grad.norm().item() for x in weights))
        for x in weights:
            x.grad.mul_(min(0.1 / (norm + 1e-6), 1))
    elif "clipped_by_value" in changes:
        nn.utils.clip_grad_value_(weights, 0.1)
    else:
        nn.utils.clip_grad_norm_(weights, 0.05 if "clipped_lower" in changes else 0.1)


def train(kind: str, seed: int, changes: Changes, steps: int = 3) -> None:
    """Train the "text" or the "image" model with these changes."""
    torch.manual_seed(seed + ("other_seed" in changes))
    device = "npu" if "on_npu" in changes else "cpu"
    model: Any = {"text": Text, "image": Image}[kind](changes).train("in_eval_mode" not in changes)
    if "scaled_head" in changes:
        model.head.weight.data *= 2
    model.to(device, torch.bfloat16 if _is_narrow(changes) else torch.float32)
    weights = own = list(model.parameters())
    if "master_weights" in changes:
        weights = [x.detach().float().requires_grad_() for x in own]
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    model = Wrapper(model) if "wrapped" in changes else model
    optimizers = _optimizers(weights, changes)
    warmup = (lambda _: 0.25) if "no_schedule" in changes else (lambda step: (step + 1) / 4)
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, warmup) for each in optimizers]
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled="grad_scaler" in changes)
    scale = 1024 if "loss_scaled" in changes else 1
    for _ in range(steps):
        inputs, labels = (x.to(device) for x in _batch(kind, changes))
        if "not_cleared" not in changes:
            model.zero_grad(set_to_none="zeroed" not in changes)
        for loss in _losses(model, inputs, labels, changes):
            scaler.scale(scale * loss if scale > 1 else loss).backward()
            loss.item()  # As for a log.
        for master, x in zip(weights, own, strict=True):
            if x.grad is not None and "not_unscaled" not in changes:
                master.grad = x.grad.to(master.dtype) / scale
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        _clip(weights, changes)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            for part in ("schedule", "step")[:: 1 if "early_schedule" in changes else -1]:
                schedule.step() if part == "schedule" else scaler.step(optimizer)
        scaler.update()
        with torch.no_grad():
            for master, x in zip(weights, own, strict=True):
                if master is not x or "clamped" in changes:
                    x.copy_(master.clamp(-2, 2) if "clamped" in changes else master)
            if "evaluated" in changes:
                model.eval()(inputs)
                model.train()


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
