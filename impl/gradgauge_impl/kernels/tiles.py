"""Squares of 16 vectors, which turn 16 short rows into a row in each lane."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradgauge_impl.kernels.compiler import inlined
from gradgauge_impl.kernels.elements import advance, wide_type
from gradgauge_impl.kernels.vectors import LANES, load_until, store

NARROW_ROW = 8 * LANES  # The most classes that the columns have room for.
_I32 = ir.IntType(32)


@intrinsic
def new_columns(_typing: Any, prototype: Any) -> Any:
    """Room on the stack for a vector for each class of a narrow row."""

    def generate(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        element = context.get_value_type(wide_type(prototype))
        room = cgutils.alloca_once(builder, element, size=NARROW_ROW * LANES)
        room.align = 64
        return room

    return types.CPointer(wide_type(prototype))(prototype), generate


@intrinsic
def _transpose(_typing: Any, tile: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        vector = ir.VectorType(context.get_value_type(tile.dtype), LANES)
        first = builder.bitcast(args[0], vector.as_pointer())
        places = [builder.gep(first, [_I32(row)]) for row in range(LANES)]
        rows, half = [builder.load(place, align=1) for place in places], LANES // 2
        zips = [
            ir.VectorType(_I32, LANES)([start + i // 2 + i % 2 * LANES for i in range(LANES)])
            for start in (0, half)
        ]
        for _ in range(LANES.bit_length() - 1):  # Each perfect shuffle rotates the index's bits.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, picks) for pair in pairs for picks in zips]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place, align=1)

    return types.none(tile), generate


@inlined
def load_columns(columns: Any, source: Any, rows: int, classes: int) -> None:
    """From the first 16 of the `rows` that follow `source`. Lanes without a row hold zeros."""
    for start in range(0, classes, LANES):
        tile = advance(columns, start * LANES)
        for lane in range(LANES):
            store(tile, lane * LANES, load_until(source, lane * classes + start, rows * classes, 0))
        _transpose(tile)
