"""Two small trainings: `python sample.py DEVICE`, with `--own` for the card's own operators.

It is copied to a folder of its own, and run there like any user's script.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Network(nn.Module):
    """A convolutional stem and a transformer's block. `own` are Ascend's operators, or None."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(16, 128, 2, stride=2),
        )  # fmt: skip
        self.own, self.norm, self.qkv = own, nn.RMSNorm(128, 1e-6), nn.Linear(128, 384, bias=False)
        self.up, self.down, self.head = nn.Linear(128, 256), nn.Linear(128, 128), nn.Linear(128, 10)

    def forward(self, images: Tensor) -> Any:
        x, own = self.stem(images).flatten(2).mT.contiguous(), self.own
        normal = own.npu_rms_norm(x, self.norm.weight.to(x.dtype))[0] if own else self.norm(x)
        q, k, v = self.qkv(normal).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        if own:
            angles = torch.linspace(0, 3, 64 * 64, device=x.device).view(1, 1, 64, 64).to(q.dtype)
            q = own.npu_rotary_mul(q, angles.cos(), angles.sin())
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + functional.dropout(mixed.transpose(1, 2).flatten(2), 0.1)
        gate, value = (wide := self.up(x)).chunk(2, -1)
        x = x + self.down(own.npu_swiglu(wide) if own else functional.silu(gate) * value)
        return self.head(x.mean(1))


def main() -> None:
    place, is_audited = torch.device(sys.argv[1].partition(":")[0]).type, "--own" in sys.argv
    if place == "npu" and not hasattr(torch, "npu") and find_spec("torch_npu"):
        import_module("torch_npu")
    has_own = is_audited and place == "npu" and hasattr(torch.ops.npu, "npu_swiglu")
    torch.manual_seed(0)
    model = Network(torch.ops.npu if has_own else None).to(sys.argv[1])
    optimizer = torch.optim.AdamW(model.parameters(), fused=is_audited)
    for step in range(3):
        images, labels = (x.to(sys.argv[1]) for x in (torch.randn(8, 3, 32, 32), torch.arange(8)))
        # Cards have other kernels for half types, such as flash attention.
        with torch.autocast(place, torch.float16, enabled=is_audited and step > 0):
            loss = functional.cross_entropy(model(images).float(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
