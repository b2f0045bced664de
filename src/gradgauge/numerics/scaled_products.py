"""torch's scaled products of float8 matrices, by their formula. They have no float64 kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def _product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> Tensor:
    product = _scaled(a, [scale_a]) @ _scaled(b, [scale_b])
    return product if bias is None else product + bias


def _product_by_recipe(
    a: Tensor,
    b: Tensor,
    scales_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scales_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    *_: Any,
    **__: Any,
) -> Tensor:
    if any((*swizzle_a, *swizzle_b)):
        raise NotImplementedError("a product with swizzled scales cannot be run in float64")
    product = _scaled(a, scales_a) @ _scaled(b, scales_b)
    return product if bias is None else product + bias


def _scaled(matrix: Tensor, scales: Sequence[Tensor]) -> Tensor:
    """A scale is for the whole matrix, for each row or column, or for each block."""
    for scale in scales:
        for axis in range(2 * (scale.dim() == 2)):
            if 1 < scale.shape[axis] < matrix.shape[axis]:
                block = 1 << (-(-matrix.shape[axis] // scale.shape[axis]) - 1).bit_length()
                scale = scale.repeat_interleave(block, axis).narrow(axis, 0, matrix.shape[axis])
        matrix = matrix * scale
    return matrix


SCALED_PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "_scaled_mm.default": _product,
    "_scaled_mm_v2.default": _product_by_recipe,
}
