"""Attention by its textbook formula, in place of torch's fused operation on the CPU.

The fused operation hides the scores and the weights, which other kernels round. Here they are
computed for a few queries at a time, because all the scores of a long sequence do not fit in
memory. The two functions take the arguments of the fused operation and of its backward pass.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 20


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    parts = _weights(query, key, is_causal, attn_mask, _scale(query, scale))
    return torch.cat([weights @ value for _, weights in parts], -2)


def attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    keys, values = _for_each_head(key, query), _for_each_head(value, query)
    of_query, of_keys, of_values = [], torch.zeros_like(keys), torch.zeros_like(values)
    for rows, weights in _weights(query, keys, is_causal, attn_mask, _scale(query, scale)):
        upstream = grad_out[..., rows, :]
        of_weights = upstream @ values.mT
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        of_query.append(of_scores @ keys * _scale(query, scale))
        of_keys += of_scores.mT @ query[..., rows, :] * _scale(query, scale)
        of_values += weights.mT @ upstream
    shared = (x.unflatten(-3, (key.shape[-3], -1)).sum(-3) for x in (of_keys, of_values))
    return torch.cat(of_query, -2), *shared


def _weights(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    queries, keys = query.shape[-2], key.shape[-2]
    step = max(_SCORES_AT_ONCE // (query.shape[:-2].numel() * keys), 1)
    for rows in (slice(first, first + step) for first in range(0, queries, step)):
        scores = query[..., rows, :] @ key.mT * scale
        if mask is not None:
            scores += mask.expand(*scores.shape[:-2], queries, keys)[..., rows, :]
        if is_causal:
            scores.masked_fill_(torch.arange(keys) > torch.arange(queries)[rows, None], -math.inf)
        yield rows, scores.softmax(-1).masked_fill_(scores.isneginf(), 0)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """In grouped-query attention, several heads share a key and a value."""
    return x.repeat_interleave(query.shape[-3] // x.shape[-3], -3)


def _scale(query: Tensor, given: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if given is None else given
