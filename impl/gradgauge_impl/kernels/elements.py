"""Tensor memory as kernels see it.

Numba has no half types on the CPU, so a kernel sees float16 as int16 and bfloat16 as uint16,
and converts with `widen` and `narrow`.
"""

import platform
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FLOAT16, _BFLOAT16 = types.int16, types.uint16
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()

# An empty array of each storage type. Passing one tells a kernel which type to compile for.
SPECIMENS = {
    torch.float64: np.empty(0, np.float64),
    torch.float32: np.empty(0, np.float32),
    torch.float16: np.empty(0, np.int16),
    torch.bfloat16: np.empty(0, np.uint16),
}


def converts_float16() -> bool:
    """Without the instructions, LLVM calls a library function that Numba does not link."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return "+f16c" in features or platform.machine().lower() in ("aarch64", "arm64")


@intrinsic
def pointer(_typing: Any, address: Any, specimen: Any) -> Any:
    """The integer `address` as a pointer to elements of `specimen`'s type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(specimen.dtype)(address, specimen), generate


@intrinsic
def widen(_typing: Any, stored: Any) -> Any:
    """A stored element in the type that arithmetic uses."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if stored == _FLOAT16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), _F32)
        if stored == _BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), _F32)
        return args[0]

    return (types.float64 if stored == types.float64 else types.float32)(stored), generate


@intrinsic
def narrow(_typing: Any, value: Any, specimen: Any) -> Any:
    """`value` rounded to `specimen`'s storage type, ties to even."""
    stored = specimen.dtype

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if stored == _FLOAT16:
            return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), _I16)
        if stored == _BFLOAT16:
            return _round_to_bfloat16(builder, args[0])
        return args[0]

    wide = types.float64 if stored == types.float64 else types.float32
    return stored(wide, specimen), generate


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))
    # The carry could turn a NaN's payload into an infinity or a zero.
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)
