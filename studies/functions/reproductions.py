"""Each failure of the studies, shown without gradgauge. A function gives None if it has gone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, randn, tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten


def _gradient(function: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(function(leaf, *others).sum(), leaf)[0]


def _decomposition(operation: Any, *inputs: Any) -> str | None:
    native = _gradient(operation, *inputs)
    try:
        decomposed = _gradient(decomposition_table[operation], *inputs)
    except RuntimeError as error:
        return f"its backward pass raises: {error}"
    if torch.allclose(decomposed, native, rtol=1e-4, atol=0):
        return None
    first = (f"{each.flatten()[0]:.6g}" for each in (inputs[0], decomposed, native))
    return "at {} the gradient is {}, and the native operation's {}".format(*first)


def _causal_loss_of_transposed_logits() -> str | None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    try:
        ForCausalLMLoss(randn(12, 4, 50).transpose(0, 1), torch.randint(50, (4, 12)), 50)
    except RuntimeError as error:
        return f"logits with the batch second in memory raise: {error}"
    return None


def _chunked(name: str, **options: Any) -> Callable[..., Tensor]:
    from liger_kernel import chunked_loss

    module = getattr(chunked_loss, f"LigerFusedLinear{name}Loss")(compiled=False, **options)
    return lambda *inputs: module(*inputs)[0]


def _chunks_summed_in_bfloat16(name: str) -> str | None:
    torch.manual_seed(0)
    weight, hidden = (randn(50, 32) / 6).bfloat16(), randn(1030, 12, 32).bfloat16()
    target = torch.randint(50, (1030, 12))
    right = _gradient(_chunked(name), weight.double(), hidden.double(), target)
    many, one = (
        (_gradient(_chunked(name, chunk_size=size), weight, hidden, target) - right).norm()
        / right.norm()
        for size in (1, 515)
    )
    found = f"the weight's gradient is {many:.1%} off in 515 chunks, and {one:.1%} in one"
    return found if many > 4 * one else None


def _dpo_without_chosen_tokens() -> str | None:
    target = torch.tensor([[-100], [3]])
    loss = _chunked("DPO", use_ref_model=False)(randn(50, 32), randn(2, 1, 32), target)
    return "the loss is NaN if every chosen label is ignored" if loss.isnan() else None


def _jsd_of_a_sure_teacher() -> str | None:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1, compiled=False)
    student, label = (torch.zeros(1, 2), torch.eye(2)), tensor([0])
    near, far = (loss(*student, tensor([[gap, 0]]), torch.eye(2), label) for gap in (50.0, 200.0))
    found = f"the loss is {near:.3f} if the teacher's logits are 50 apart, and {far:.3f} at 200"
    return None if torch.allclose(near, far) else found


_DECOMPOSED: dict[Any, tuple[Any, ...]] = {
    **dict.fromkeys(
        (aten.softplus.default, aten.elu.default, aten.celu.default, aten.selu.default),
        (tensor([100.0]),),
    ),
    **dict.fromkeys((aten.sinc.default, aten.sigmoid.default, aten.tanh.default), (tensor([0.0]),)),
    aten.linalg_vector_norm.default: (torch.zeros(3),),
    aten.binary_cross_entropy.default: (tensor([0.0]), tensor([0.5])),
    aten.soft_margin_loss.default: (torch.full((4096,), 88.0), -torch.ones(4096)),
    aten.renorm.default: (torch.ones(2, 3).bfloat16(), 2, 0, 1.0),
    aten.lerp.Scalar: (torch.ones(3, 2).T, torch.ones(2, 3), 0.3),
}
REPRODUCTIONS: dict[str, Callable[[], str | None]] = {
    **{str(op).split(".")[1]: partial(_decomposition, op, *at) for op, at in _DECOMPOSED.items()},
    **{name: partial(_chunks_summed_in_bfloat16, name) for name in ("CPO", "SimPO", "ORPO")},
    "JSD": _jsd_of_a_sure_teacher,
    "DPO": _dpo_without_chosen_tokens,
    "ForCausalLMLoss": _causal_loss_of_transposed_logits,
}
