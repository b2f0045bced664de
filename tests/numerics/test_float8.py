"""Float8 inputs, results and scaled products are judged like any other dtype."""

import pytest
import torch
from torch.nn import functional

from gradgauge import assert_accurate, function_routine

pytestmark = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])


def verify(subject, trusted, *inputs):
    return assert_accurate(function_routine(subject, inputs, against=trusted))


def test_a_quantizer(dtype):
    most, x = torch.finfo(dtype).max, torch.randn(32, 64)

    def scale_of(x):
        return x.detach().abs().amax(-1, keepdim=True).clamp_min(1e-12) / most

    def trusted(x):
        return (x.detach() / scale_of(x)).to(dtype), scale_of(x)

    def by_the_reciprocal(x):
        return (x.detach() * (1 / scale_of(x))).clamp(-most, most).to(dtype), scale_of(x)

    def truncating(x):
        kept = (x.detach() / scale_of(x)).view(torch.int32) & -int(2**23 * torch.finfo(dtype).eps)
        return kept.view(torch.float32).to(dtype), scale_of(x)

    assert verify(by_the_reciprocal, trusted, x)
    with pytest.raises(AssertionError, match=r"a drift toward zero|a gain of 0\.9"):
        verify(truncating, trusted, x)


def by_hand(a, b, scale_a, scale_b):
    return (a.float() @ b.float().T * scale_a * scale_b).bfloat16()


def scaled_mm(a, b, scale_a, scale_b):
    a, b = a.contiguous(), b.contiguous()
    return torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.bfloat16)


def by_recipe(a, b, scale_a, scale_b):
    a, b, whole = a.contiguous(), b.contiguous(), functional.ScalingType.TensorWise
    return functional.scaled_mm(a, b.T, scale_a, whole, scale_b, whole)


@pytest.mark.parametrize("product", [scaled_mm, by_recipe][: 1 + hasattr(functional, "scaled_mm")])
def test_a_scaled_product(dtype, product):
    def with_a_rounded_scale(a, b, scale_a, scale_b):
        return by_hand(a, b, scale_a.to(dtype).float(), scale_b)

    def with_a_narrow_accumulator(a, b, scale_a, scale_b):
        parts = zip(a.split(2, -1), b.split(2, -1), strict=True)
        return sum(by_hand(*each, scale_a, scale_b) for each in parts)

    matrices = [torch.randn(rows, 256).to(dtype) for rows in (32, 48)]
    inputs = *matrices, torch.tensor(0.265), torch.tensor(1.7)
    assert verify(product, by_hand, *inputs)
    assert verify(by_hand, product, *inputs)
    for wrong in (with_a_rounded_scale, with_a_narrow_accumulator):
        with pytest.raises(AssertionError, match="value: "):
            assert_accurate(function_routine(wrong, inputs, against=product), workload="captured")
