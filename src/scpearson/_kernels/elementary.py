"""Vector arithmetic that the compiler does not find by itself: exp, log1p, bits and short rows."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from .compilation import intrinsic_or, scalar_kernel

_LN2 = math.log(2)
_LN2_HEAD = math.floor(_LN2 * 2**32) / 2**32  # Its product with an exponent is exact.
_LN2_TAIL = 1.9082149292705877e-10
_ROUNDER = 1.5 * 2**52  # Adding this leaves the nearest integer in the low bits.
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(21, 0, -2))


@intrinsic_or(lambda mask: np.uint64((int(mask) & -int(mask)).bit_length() - 1))
def trailing_zeros(_: Any, mask: Any) -> Any:
    """The position of the lowest set bit of a uint64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.uint64(types.uint64), generate


@intrinsic_or(lambda table, index, values: np.add(table[index], values, out=table[index]))
def add_to_row(_: Any, table: Any, index: Any, values: Any) -> Any:
    """table[index] += values, as one vector. `table` is C-ordered, with a column per value."""
    if not (table.layout == "C" and table.ndim == 2 and table.dtype == values.dtype):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(table)(context, builder, arguments[0])
        start = context.cast(builder, arguments[1], index, types.intp)
        first, checked = [start, start.type(0)], context.enable_boundscheck
        pointer = cgutils.get_item_pointer(context, builder, table, array, first, False, checked)
        vector = ir.VectorType(context.get_value_type(table.dtype), values.count)(None)
        for lane, value in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
        pointer = builder.bitcast(pointer, vector.type.as_pointer())
        total = builder.fadd(builder.load(pointer, align=1), vector)
        builder.store(total, pointer, align=1)

    return types.void(table, index, values), generate


@scalar_kernel
def clamp(value: float, low: float, high: float) -> float:
    value = low if value < low else value
    return high if value > high else value


@scalar_kernel
def exp(x: float) -> float:
    """eˣ to rounding, saturating at e^±700."""
    x = clamp(x, -700.0, 700.0)
    shifted = np.float64(x * (1 / _LN2) + _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = (x - exponent * _LN2_HEAD) - exponent * _LN2_TAIL
    series = 0.0
    for coefficient in _EXP_SERIES:
        series = series * rest + coefficient
    return series * np.int64((shifted.view(np.int64) + 1023) << 52).view(np.float64)


@scalar_kernel
def log1p(x: float) -> float:
    """ln(1 + x) to rounding, for x ≥ 0."""
    bits = np.float64(1.0 + x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    rest = x if exponent == 0 else np.int64(bits - (exponent << 52)).view(np.float64) - 1.0
    ratio = rest / (2.0 + rest)
    series = 0.0
    for coefficient in _ATANH_SERIES:
        series = series * (ratio * ratio) + coefficient
    return np.int32(exponent) * _LN2 + series * ratio
