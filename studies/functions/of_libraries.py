"""transformers' norms, rotary embedding and loss, and Liger-Kernel's chunked losses.

Each is held against its formula, written here in plain torch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from liger_kernel import chunked_loss
from torch import Tensor, nn, randn
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from studies.functions.pairs import Pair

_WIDTH, _CLASSES, _BETA = 32, 50, 0.1


class _OffsetNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), [_WIDTH], 1 + self.weight.float(), 1e-6).to(x.dtype)


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    turn = torch.complex(cos.float(), sin.float()).chunk(2, -1)[0].unsqueeze(1)
    turned = (torch.complex(*x.float().chunk(2, -1)) * turn for x in (q, k))
    return [torch.cat([z.real, z.imag], -1).to(q.dtype) for z in turned]


def _rotary_inputs() -> dict[str, Tensor]:
    angle = randn(2, 12, 8).repeat(1, 1, 2)
    q, k = (randn(2, heads, 12, 16, requires_grad=True) for heads in (6, 3))
    return {"q": q, "k": k, "cos": angle.cos(), "sin": angle.sin()}


def _next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten())


def of_transformers() -> dict[str, Pair]:
    def hidden() -> list[Tensor]:
        return [randn(4, 12, _WIDTH)]

    def tokens() -> list[Tensor]:
        return [randn(4, 12, _CLASSES), torch.randint(_CLASSES, (4, 12))]

    plain = nn.LayerNorm(_WIDTH, elementwise_affine=False)
    return {
        "LlamaRMSNorm": Pair(LlamaRMSNorm(_WIDTH), nn.RMSNorm(_WIDTH, 1e-6), hidden),
        "T5LayerNorm": Pair(T5LayerNorm(_WIDTH), nn.RMSNorm(_WIDTH, 1e-6), hidden),
        "GemmaRMSNorm": Pair(GemmaRMSNorm(_WIDTH), _OffsetNorm(), hidden),
        "OlmoLayerNorm": Pair(OlmoLayerNorm(_WIDTH), plain, hidden),
        "apply_rotary_pos_emb": Pair(apply_rotary_pos_emb, _rotated, _rotary_inputs),
        "ForCausalLMLoss": Pair(
            lambda x, y: ForCausalLMLoss(x, y, x.shape[-1]), _next_token_loss, tokens
        ),
    }


def _preference(
    penalty: Callable[[Tensor, Tensor], Tensor],
    weight: Tensor,
    hidden: Tensor,
    target: Tensor,
    *,
    average: bool,
    nll: bool = True,
) -> Tensor:
    """The first half of the batch is chosen, and the second rejected."""
    if len(target) % 2:
        raise ValueError("the batch must hold pairs")
    logits, kept = (hidden @ weight.T).float(), target != -100
    losses = functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none")
    totals = losses.view(target.shape).sum(-1)
    chosen, rejected = (-totals / (kept.sum(-1) if average else 1)).chunk(2)
    loss = penalty(chosen, rejected).mean()
    return loss + totals.chunk(2)[0].sum() / kept.chunk(2)[0].sum() if nll else loss


def _margin(chosen: Tensor, rejected: Tensor, gamma: float = 0.0) -> Tensor:
    return -functional.logsigmoid(_BETA * (chosen - rejected) - gamma)


def _odds(chosen: Tensor, rejected: Tensor) -> Tensor:
    odds = [log_p - (-log_p.expm1()).log() for log_p in (chosen, rejected)]
    return -_BETA * functional.logsigmoid(odds[0] - odds[1])


def _distilled(
    hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor, target: Tensor
) -> Tensor:
    own, other = (
        (x @ w.T).float().log_softmax(-1) for x, w in ((hidden, weight), (teacher, teacher_weight))
    )
    mixture = torch.logaddexp(own, other) - torch.log(torch.tensor(2.0))
    divergence = sum((each.exp() * (each - mixture)).sum(-1) for each in (own, other)) / 2
    kept = target != -100
    total = functional.nll_loss(own, target, reduction="sum") + (divergence * kept).sum()
    return total / (2 * kept.sum().clamp_min(1))


def of_liger() -> dict[str, Pair]:
    def pairs() -> list[Tensor]:
        return [randn(_CLASSES, _WIDTH) / 6, randn(4, 12, _WIDTH), torch.randint(_CLASSES, (4, 12))]

    def students() -> list[Tensor]:
        own = [randn(24, _WIDTH).requires_grad_(), (randn(_CLASSES, _WIDTH) / 6).requires_grad_()]
        return [*own, randn(24, 40), randn(_CLASSES, 40) / 6, torch.randint(_CLASSES, (24,))]

    def loss(name: str, **options: Any) -> Callable[..., Tensor]:
        module = getattr(chunked_loss, f"LigerFusedLinear{name}Loss")(compiled=False, **options)
        return lambda *inputs: module(*inputs) if name == "JSD" else module(*inputs)[0]

    return {
        "CPO": Pair(loss("CPO"), partial(_preference, _margin, average=False), pairs),
        "DPO": Pair(
            loss("DPO", use_ref_model=False),
            partial(_preference, _margin, average=False, nll=False),
            pairs,
        ),
        "SimPO": Pair(
            loss("SimPO"), partial(_preference, partial(_margin, gamma=0.5), average=True), pairs
        ),
        "ORPO": Pair(loss("ORPO"), partial(_preference, _odds, average=True), pairs),
        "JSD": Pair(loss("JSD"), _distilled, students),
    }
