"""Runs the wheel's own NpuFusedRMSprop beside ours on the stand-in, and prints how far they part.

The package's __init__ needs CANN, so its Python files are loaded under an empty package, with
plain torch in place of the four C++ operations that they call.
"""

import importlib
import itertools
import sys
import types

from gradgauge.devices import open_device  # isort: skip  Before torch.

import torch

from gradgauge_impl import FusedRMSprop

OPTIONS = {
    "lr": (1e-2, 1e-3),
    "alpha": (0.99, 0.5),
    "eps": (1e-8, 1e-3),
    "weight_decay": (0, 0.1),
    "momentum": (0, 0.9),
    "centered": (False, True),
}


def load_vendor(wheel):
    def module(name, **members):
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)

    def move_into(tensor, combined, offset):
        tensor.set_(
            combined.untyped_storage(),
            combined.storage_offset() + offset,
            tensor.shape,
            tensor.stride(),
        )

    module(
        "torch_npu",
        __path__=[wheel],
        get_npu_format=lambda tensor: 2,
        npu_format_cast=lambda tensor, _: tensor,
        get_storage_size=torch.numel,
        npu_change_data_ptr=move_into,
    )
    for name in ("utils", "optim"):
        module(f"torch_npu.{name}", __path__=[f"{wheel}/{name}"])
    module("torch_npu.utils._error_code", ErrCode=None, pta_error=lambda code: "")
    vars(sys.modules["torch_npu.utils"]).update(
        (name, function)
        for name, function in vars(
            importlib.import_module("torch_npu.utils.combine_tensors")
        ).items()
        if "combine" in name
    )
    return importlib.import_module("torch_npu.optim.npu_fused_rmsprop").NpuFusedRMSprop


def train(optimizer_class, place, options):
    generator = torch.Generator().manual_seed(0)
    start = [0.02 * torch.randn(shape, generator=generator) for shape in ((5, 7), (11,), (3,))]
    params = [weight.to(place, copy=True).requires_grad_() for weight in start]
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.005}]
    optimizer = optimizer_class(groups, **options)
    for param in params:
        param.grad = torch.zeros_like(param)
    for _ in range(10):
        for param in params:
            param.grad.copy_(torch.randn(param.shape, generator=generator))
        optimizer.step()
    return torch.cat([(p.detach().cpu() - s).flatten() for p, s in zip(params, start, strict=True)])


if __name__ == "__main__":
    place, vendor = open_device("npu-standin").place, load_vendor(sys.argv[1])
    for values in itertools.product(*OPTIONS.values()):
        chosen = dict(zip(OPTIONS, values, strict=True))
        theirs = train(vendor, place, chosen)
        ours = (train(FusedRMSprop, where, chosen) for where in (place, "cpu"))
        print(max(float((update - theirs).norm() / theirs.norm()) for update in ours))
