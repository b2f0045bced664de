"""Tensor memory as kernels see it.

Numba has no half types on the CPU, so a kernel sees float16 as int16 and bfloat16 as uint16,
and converts with `widen` and `narrow`.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_FLOAT16, _BFLOAT16 = types.int16, types.uint16
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()

# A zero of each storage type. Passing one tells a kernel which type to compile for.
PROTOTYPES = {
    torch.float64: np.float64(0),
    torch.float32: np.float32(0),
    torch.float16: np.int16(0),
    torch.bfloat16: np.uint16(0),
}
DOUBLE, INDEX = np.float64(0), np.int64(0)


def wide_type(stored: Any) -> Any:
    return types.float32 if stored in (_FLOAT16, _BFLOAT16) else stored


@intrinsic
def pointer(_typing: Any, address: Any, prototype: Any) -> Any:
    """The integer `address` as a pointer to elements of `prototype`'s type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(prototype)(types.int64, prototype), generate


@intrinsic
def advance(_typing: Any, start: Any, elements: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return start(start, types.int64), generate


@intrinsic
def prefetch(_typing: Any, start: Any, index: Any) -> Any:
    """Ask for an element's cache line. Any address is harmless."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        for_reading, into_level_two, data = _I32(0), _I32(2), _I32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_level_two, data)

    return types.none(start, types.int64), generate


@intrinsic
def widen(_typing: Any, stored: Any) -> Any:
    """A stored element in the type that arithmetic uses."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit_widening(builder, args[0], stored)

    return wide_type(stored)(stored), generate


@intrinsic
def narrow(_typing: Any, value: Any, prototype: Any) -> Any:
    """`value` rounded to `prototype`'s storage type, ties to even."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit_narrowing(builder, args[0], prototype)

    return prototype(wide_type(prototype), prototype), generate


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_widening(builder: Any, value: Any, stored: Any) -> Any:
    """Of a scalar or a vector."""
    single, word = _like(value, _F32), _like(value, _I32)
    if stored == _FLOAT16:
        return builder.fpext(builder.bitcast(value, _like(value, ir.HalfType())), single)
    if stored == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, word), word(16)), single)
    return value


def emit_narrowing(builder: Any, value: Any, stored: Any) -> Any:
    short, word = _like(value, _I16), _like(value, _I32)
    if stored == _FLOAT16:
        return builder.bitcast(builder.fptrunc(value, _like(value, ir.HalfType())), short)
    if stored != _BFLOAT16:
        return value
    bits = builder.bitcast(value, word)
    odd = builder.and_(builder.lshr(bits, word(16)), word(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, word(0x7FFF))), word(16))
    # The carry could turn a NaN's payload into an infinity or a zero.
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, word(0x7FC0), rounded), short)


def _like(value: Any, element: Any) -> Any:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element
