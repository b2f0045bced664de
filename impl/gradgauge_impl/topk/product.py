"""The product of many polynomials with non-negative coefficients, as a tree.

A tensor of polynomials has shape (coefficient, row, factor). Only positive terms are ever
added, forward and backward, so nothing cancels.
"""

from typing import Any

import torch
from torch import Tensor

# Coefficients of at most 1 grow no larger than 2^factors, so the first levels cannot overflow.
_FACTORS_SAFE_WITHOUT_RESCALING = 16


def truncated_product(factors: Tensor, degree: int) -> tuple[Tensor, Tensor]:
    """Multiply linear factors whose coefficients are at most 1, up to the term of `degree`.

    Returns the coefficients, (degree + 1, row), and the log of the number that each row's were
    divided by.
    """
    log_scale = factors.new_zeros(factors.shape[1])
    multiplied = 1
    while factors.shape[2] > 1:
        factors = _MultiplyHalves.apply(factors, degree)  # type: ignore[no-untyped-call]
        multiplied *= 2
        if multiplied > _FACTORS_SAFE_WITHOUT_RESCALING:
            largest = factors.detach().amax(0).clamp_min(torch.finfo(factors.dtype).tiny)
            factors = factors / largest
            log_scale = log_scale + largest.log().sum(-1)
    return factors.squeeze(2), log_scale


class _MultiplyHalves(torch.autograd.Function):
    """Multiply the first half of the factors by the second. An odd one out passes through."""

    generate_vmap_rule = True

    @staticmethod
    def forward(factors: Tensor, degree: int) -> Tensor:
        terms, rows, count = factors.shape
        pairs = count // 2
        product = factors.new_zeros(min(2 * terms - 1, degree + 1), rows, count - pairs)
        left, right = factors[..., :pairs], factors[..., pairs : 2 * pairs]
        for power in range(terms):
            reach = min(terms, len(product) - power)
            product[power : power + reach, :, :pairs].addcmul_(left[power], right[:reach])
        product[:terms, :, pairs:] = factors[..., 2 * pairs :]
        return product

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        # Built from differentiable operations, so that second derivatives are right.
        (factors,) = ctx.saved_tensors
        terms, pairs = len(factors), factors.shape[2] // 2
        gradient = upstream.new_zeros(factors.shape)
        left, right = slice(pairs), slice(pairs, 2 * pairs)
        for power in range(terms):
            shifted = upstream[power : power + terms, :, :pairs]
            gradient[: len(shifted), :, left].addcmul_(shifted, factors[power, :, right])
            gradient[: len(shifted), :, right].addcmul_(shifted, factors[power, :, left])
        gradient[..., 2 * pairs :] = upstream[:terms, :, pairs:]
        return gradient, None
