"""exp, log and random bits on vectors. The floating ones are right to about one rounding."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from gradgauge_impl.kernels.compiler import inlined
from gradgauge_impl.kernels.vectors import convert, library_log, multiply_add, reinterpret, where

_LN2 = math.log(2)
# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
_ROOT_HALF_BITS, _MANTISSA_BITS = 0x3F3504F3, 0x7FFFFF
_SINGLE = np.float32(0)
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def exp(x: Any) -> Any:
    """For x up to 0. Where the result would be subnormal it is 0; NaN stays NaN."""
    raise NotImplementedError("only kernels can call this")


@overload(exp, jit_options={"forceinline": True, "no_cfunc_wrapper": True})
def _exp(x: Any) -> Any:
    degree, mantissa, bias = (7, 23, 127) if x.element == types.float32 else (13, 52, 1023)
    taylor = tuple(1 / math.factorial(power) for power in reversed(range(degree + 1)))
    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    rounder, lowest = 1.5 * 2.0**mantissa + bias, (2 - bias) * _LN2

    def exp(x: Any) -> Any:
        rounded = multiply_add(x, 1 / _LN2, rounder)
        power = rounded - rounder
        rest = multiply_add(power, -_LN2_LOW, multiply_add(power, -_LN2_HIGH, x))
        series = multiply_add(rest, taylor[0], taylor[1])
        for index in range(2, degree + 1):
            series = multiply_add(series, rest, taylor[index])
        return where(x < lowest, 0, series * reinterpret(reinterpret(rounded) << mantissa))

    return exp


def log(x: Any) -> Any:
    """For positive, normal numbers."""
    raise NotImplementedError("only kernels can call this")


@overload(log, jit_options={"forceinline": True, "no_cfunc_wrapper": True})
def _log(x: Any) -> Any:
    def lane_by_lane(x: Any) -> Any:
        return library_log(x)

    return _single_log if x.element == types.float32 else lane_by_lane


def _single_log(x: Any) -> Any:
    shifted = reinterpret(x) + (0x3F800000 - _ROOT_HALF_BITS)
    power = convert((shifted >> 23) - 127, _SINGLE)
    mantissa = reinterpret((shifted & _MANTISSA_BITS) + _ROOT_HALF_BITS)
    s = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 artanh(s)
    square = s * s
    series = multiply_add(multiply_add(square, 2 / 9, 2 / 7), square, 2 / 5)
    series = multiply_add(multiply_add(series, square, 2 / 3), square, 2)
    return multiply_add(power, _LN2, series * s)


@inlined
def threefry(first: Any, second: Any, key: int) -> Any:
    """Two vectors of random int32 from two of counters: Threefry-2x32-20 (Salmon et al. 2011)."""
    low, high = key & 0xFFFFFFFF, (key >> 32) & 0xFFFFFFFF
    parity = low ^ high ^ 0x1BD11BDA
    first, second = _four_rounds(first + low, second + high, 0)
    first, second = _four_rounds(first + high, second + (parity + 1), 4)
    first, second = _four_rounds(first + parity, second + (low + 2), 0)
    first, second = _four_rounds(first + low, second + (high + 3), 4)
    first, second = _four_rounds(first + high, second + (parity + 4), 0)
    return first + parity, second + (low + 5)


@inlined
def _four_rounds(first: Any, second: Any, start: int) -> Any:
    for index in range(start, start + 4):
        first += second
        second = ((second << _ROTATIONS[index]) | (second >> (32 - _ROTATIONS[index]))) ^ first
    return first, second
