"""Vectors of 16 numbers, for Numba.

LLVM will not vectorise a sum or a maximum of floats without fast-math flags. These vectors need
none, add in one fixed order, and map to whatever registers the processor has. Operators work lane
by lane, and a scalar operand takes the vector's type.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gradgauge_impl.kernels.elements import call, emit_narrowing, emit_widening, wide_type

LANES = 16
_I32 = ir.IntType(32)
_LANE_NUMBERS = ir.VectorType(_I32, LANES)(list(range(LANES)))


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


_MASK = Vector(types.boolean)


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))


def _operands(context: Any, builder: Any, kinds: Any, args: Any) -> list[Any]:
    element = _first_vector(*kinds).element
    return [
        value
        if isinstance(kind, Vector)
        else _splat(builder, context.cast(builder, value, kind, element))
        for kind, value in zip(kinds, args, strict=True)
    ]


def _first_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def _define(operations: tuple[Any, ...], floating: str, integer: str, *, compares: bool) -> None:
    def typer(_context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            vector = _first_vector(left, right)
            return _MASK if compares and vector is not None else vector

        return result

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = _operands(context, builder, signature.args, args)
        is_float = isinstance(_first_vector(*signature.args).element, types.Float)
        if not compares:
            return getattr(builder, floating if is_float else integer)(left, right)
        ordered = builder.fcmp_unordered if floating == "!=" else builder.fcmp_ordered
        return (ordered if is_float else builder.icmp_signed)(floating, left, right)

    for operation in operations:
        type_callable(operation)(typer)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(operation, *kinds)(generate)


for _name, _floating, _integer in (
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("and", "", "and_"),
    ("or", "", "or_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "lshr"),
):
    _both = getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__")
    _define(_both, _floating, _integer, compares=False)
for _name, _symbol in (("lt", "<"), ("gt", ">"), ("eq", "=="), ("ne", "!=")):
    _define((getattr(operator, _name),), _symbol, _symbol, compares=True)


def _lanes_before(builder: Any, start: Any, stop: Any) -> Any:
    remaining = builder.trunc(builder.sub(stop, start), _I32)
    return builder.icmp_signed("<", _LANE_NUMBERS, _splat(builder, remaining))


def _is_whole(builder: Any, start: Any, stop: Any) -> Any:
    return builder.icmp_signed("<=", builder.add(start, start.type(LANES)), stop)


def _vector_address(builder: Any, args: Any, lane: Any) -> Any:
    """`args` begins with a pointer and an index."""
    return builder.bitcast(builder.gep(args[0], [args[1]]), ir.VectorType(lane, LANES).as_pointer())


@intrinsic
def load(_typing: Any, source: Any, start: Any) -> Any:
    """The elements from `start` on, widened."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        address = _vector_address(builder, args, context.get_value_type(source.dtype))
        return emit_widening(builder, builder.load(address, align=1), source.dtype)

    return Vector(wide_type(source.dtype))(source, types.int64), generate


@intrinsic
def load_until(_typing: Any, source: Any, start: Any, stop: Any, filler: Any) -> Any:
    """Like `load`, with `filler` in place of the elements from `stop` on, which it never reads."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        _, first, end, fill = args
        lane = context.get_value_type(source.dtype)
        address, stored = _vector_address(builder, args, lane), ir.VectorType(lane, LANES)
        with builder.if_else(_is_whole(builder, first, end), likely=True) as (whole, partial):
            with whole:
                all_of_it = emit_widening(builder, builder.load(address, align=1), source.dtype)
                whole_block = builder.block
            with partial:
                mask = _lanes_before(builder, first, end)
                name = f"llvm.masked.load.{_suffix(stored)}.p0"
                some = call(builder, name, stored, address, _I32(1), mask, stored(None))
                some = emit_widening(builder, some, source.dtype)
                some, partial_block = (
                    builder.select(mask, some, _splat(builder, fill)),
                    builder.block,
                )
        result = builder.phi(some.type)
        result.add_incoming(all_of_it, whole_block)
        result.add_incoming(some, partial_block)
        return result

    wide = wide_type(source.dtype)
    return Vector(wide)(source, types.int64, types.int64, wide), generate


@intrinsic
def store(_typing: Any, target: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        address = _vector_address(builder, args, context.get_value_type(target.dtype))
        builder.store(emit_narrowing(builder, args[2], target.dtype), address, align=1)

    return types.none(target, types.int64, vector), generate


@intrinsic
def store_past_cache(_typing: Any, target: Any, start: Any, vector: Any) -> Any:
    """To an address aligned to the vector's size, without reading it first. Follow with `fence`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        address = _vector_address(builder, args, context.get_value_type(target.dtype))
        value, size = emit_narrowing(builder, args[2], target.dtype), 2 * target.dtype.bitwidth
        stored = builder.store(value, address, align=min(size, 64))
        stored.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.none(target, types.int64, vector), generate


@intrinsic
def fence(_typing: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        builder.fence("seq_cst")

    return types.none(), generate


@intrinsic
def store_until(_typing: Any, target: Any, start: Any, stop: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        _, first, end, value = args
        address = _vector_address(builder, args, context.get_value_type(target.dtype))
        value = emit_narrowing(builder, value, target.dtype)
        with builder.if_else(_is_whole(builder, first, end), likely=True) as (whole, partial):
            with whole:
                builder.store(value, address, align=1)
            with partial:
                name = f"llvm.masked.store.{_suffix(value.type)}.p0"
                mask = _lanes_before(builder, first, end)
                call(builder, name, ir.VoidType(), value, address, _I32(1), mask)

    return types.none(target, types.int64, types.int64, vector), generate


@intrinsic
def spread(_typing: Any, value: Any, prototype: Any) -> Any:
    """`value` in every lane, in the type that `prototype` widens to."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _splat(builder, args[0])

    return Vector(wide_type(prototype))(wide_type(prototype), prototype), generate


@intrinsic
def lane_numbers(_typing: Any) -> Any:
    return Vector(types.int32)(), lambda *_: _LANE_NUMBERS


@intrinsic
def where(_typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_operands(context, builder, signature.args[1:], args[1:]))

    return _first_vector(chosen, otherwise)(mask, chosen, otherwise), generate


@intrinsic
def multiply_add(_typing: Any, first: Any, second: Any, addend: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _operands(context, builder, signature.args, args)
        kind = operands[0].type
        return call(builder, f"llvm.fmuladd.{_suffix(kind)}", kind, *operands)

    return _first_vector(first, second, addend)(first, second, addend), generate


def _unary(name: str) -> Any:
    def apply(_typing: Any, vector: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return call(builder, f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, args[0])

        return vector(vector), generate

    return intrinsic(apply)


square_root, library_log = _unary("sqrt"), _unary("log")


@intrinsic
def rounded(_typing: Any, vector: Any, prototype: Any) -> Any:
    """The values that `prototype`'s type would store."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit_widening(builder, emit_narrowing(builder, args[0], prototype), prototype)

    return vector(vector, prototype), generate


@intrinsic
def convert(_typing: Any, vector: Any, prototype: Any) -> Any:
    """Integers or float32 as the floats of `prototype`'s type, which is at least as wide."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_float = isinstance(vector.element, types.Float)
        change = builder.fpext if is_float else builder.sitofp
        return change(args[0], context.get_value_type(signature.return_type))

    return Vector(prototype)(vector, prototype), generate


@intrinsic
def reinterpret(_typing: Any, vector: Any) -> Any:
    """Floats as the integers with the same bits, and back."""
    family = "int" if isinstance(vector.element, types.Float) else "float"

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return Vector(getattr(types, f"{family}{vector.element.bitwidth}"))(vector), generate


@intrinsic
def bits_of(_typing: Any, mask: Any) -> Any:
    """An integer with a bit for each lane."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), generate


def _reduction(combine: Any) -> Any:
    def reduce(_typing: Any, vector: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            value, width = args[0], LANES
            while (width := width // 2) >= 1:
                halves = (list(range(start, start + width)) for start in (0, width))
                picks = (ir.VectorType(_I32, width)(half) for half in halves)
                value = combine(builder, *(builder.shuffle_vector(value, value, p) for p in picks))
            return builder.extract_element(value, _I32(0))

        return vector.element(vector), generate

    return intrinsic(reduce)


total = _reduction(lambda builder, a, b: builder.fadd(a, b))
# Of lanes without NaN.
largest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
smallest_integer = _reduction(
    lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b)
)
