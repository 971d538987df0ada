"""SIMD vectors for Numba, with elementary functions, a matrix product and a transpose.

Numba normally stores an accumulator to memory after every addition. A `Vector` is an LLVM vector
value, which stays in registers and is mapped to the vector instructions that the CPU has.

Arrays that are loaded from or stored to must be contiguous in their last dimension, and an index
addresses the first lane. `==` applies to integer vectors, `&` and `|` to masks, and the other
operators to float vectors. One operand of an operator may be a scalar.

An `@intrinsic` function receives the Numba types of its arguments, and returns its signature and a
function that generates its LLVM code.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model
from numpy.lib.stride_tricks import as_strided
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from lightning_bio.kernels.launch import njit_internal, targets_avx512

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.integer]
IRValues = Sequence[ir.Value]
Lowering = tuple[Signature, Callable[..., ir.Value | None]]

HAS_AVX512 = targets_avx512()
_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of a SIMD vector with `lane_count` elements of `dtype`."""

    def __init__(self, dtype: types.Type, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


def _get_element_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    index: IRValues,
) -> ir.Value:
    """Emit the pointer to `array[index]`."""
    array_struct = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, array_struct, index)


def _get_vector_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: IRValues,
    vector_type: Vector,
) -> ir.Value:
    """Emit a pointer to `vector_type`, for `args` that begin with an array and an index tuple."""
    array_type, index_types = signature.args[:2]
    index_values = cgutils.unpack_tuple(builder, args[1])
    index = [
        context.cast(builder, value, value_type, types.intp)
        for value, value_type in zip(index_values, index_types, strict=True)
    ]
    pointer = _get_element_pointer(context, builder, array_type, args[0], index)
    return builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer())


def _broadcast_scalar(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    value_type: types.Type,
    vector_type: Vector,
) -> ir.Value:
    """Emit a `vector_type` with `value` in every lane, unless `value_type` is a vector already."""
    if value_type == vector_type or isinstance(value_type, Vector):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    zeros = ir.Constant(context.get_value_type(vector_type), None)
    in_first_lane = builder.insert_element(zeros, scalar, _INT32(0))
    zero_indices = ir.VectorType(_INT32, vector_type.lane_count)(None)
    return builder.shuffle_vector(in_first_lane, zeros, zero_indices)


def define_load_and_splat(lane_count: int) -> tuple[Callable[..., Vector], Callable[..., Vector]]:
    """Return the intrinsics that create vectors of `lane_count` lanes.

    Returns:
        `load(array, index)`, which reads consecutive elements from the tuple `index` on, and
        `splat(scalar)`, which broadcasts a scalar to every lane.
    """

    @intrinsic
    def load(_: Context, array: types.Array, index: types.BaseTuple) -> Lowering:
        vector_type = Vector(array.dtype, lane_count)

        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
        ) -> ir.Value:
            pointer = _get_vector_pointer(context, builder, signature, args, vector_type)
            return builder.load(pointer, align=1, typ=context.get_value_type(vector_type))

        return vector_type(array, index), generate_code

    @intrinsic
    def splat(_: Context, scalar: types.Number) -> Lowering:
        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
        ) -> ir.Value:
            return _broadcast_scalar(context, builder, args[0], scalar, signature.return_type)

        return Vector(scalar, lane_count)(scalar), generate_code

    return load, splat


@intrinsic
def store(_: Context, array: types.Array, index: types.BaseTuple, vector: Vector) -> Lowering:
    """Write `vector` to consecutive elements of `array`, from the tuple `index` on."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> None:
        pointer = _get_vector_pointer(context, builder, signature, args, vector)
        builder.store(args[2], pointer, align=1)

    return types.void(array, index, Vector(array.dtype, vector.lane_count)), generate_code


@intrinsic
def where(_: Context, mask: types.Type, if_true: types.Type, if_false: types.Type) -> Lowering:
    """Select `if_true` or `if_false` by `mask`, with no branch. Two scalars must share a type."""
    result_type = if_false if isinstance(if_false, Vector) else if_true

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> ir.Value:
        true_value = _broadcast_scalar(context, builder, args[1], if_true, result_type)
        false_value = _broadcast_scalar(context, builder, args[2], if_false, result_type)
        return builder.select(args[0], true_value, false_value)

    return result_type(mask, if_true, if_false), generate_code


@intrinsic
def pack_bits(_: Context, mask: Vector) -> Lowering:
    """Return the 64 lanes of `mask` as a uint64, whose lowest bit is the first lane."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> ir.Value:
        return builder.bitcast(args[0], ir.IntType(64))

    return types.uint64(mask), generate_code


@intrinsic
def count_trailing_zeros(_: Context, bits: types.Integer) -> Lowering:
    """Return the index of the lowest set bit of `bits`, which must not be 0."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> ir.Value:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.uint64(types.uint64), generate_code


@intrinsic
def _split_exponent(_: Context, x: Vector) -> Lowering:
    """Return (m, e) with `x` = m * 2 ** e and m in [1, 2), for positive, normal float32."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> ir.Value:
        int_vector = ir.VectorType(_INT32, x.lane_count)
        float_vector = args[0].type
        bits = builder.bitcast(args[0], int_vector)
        exponent = builder.sub(builder.lshr(bits, int_vector(23)), int_vector(127))
        mantissa = builder.or_(builder.and_(bits, int_vector(0x7FFFFF)), int_vector(127 << 23))
        parts = builder.bitcast(mantissa, float_vector), builder.sitofp(exponent, float_vector)
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(x, 2)(x), generate_code


@intrinsic
def _compute_power_of_two(_: Context, exponent: Vector) -> Lowering:
    """Return 2 ** `exponent`, for float32 lanes that hold integers from -126 to 127."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> ir.Value:
        int_vector = ir.VectorType(_INT32, exponent.lane_count)
        biased_exponent = builder.add(builder.fptosi(args[0], int_vector), int_vector(127))
        return builder.bitcast(builder.shl(biased_exponent, int_vector(23)), args[0].type)

    return exponent(exponent), generate_code


def _define_operator(
    python_operator: Callable[..., object],
    emit_instruction: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value],
    returns_mask: bool = False,
) -> None:
    """Overload the binary `python_operator` for vectors, as the code of `emit_instruction`."""

    @intrinsic
    def apply_operator(_: Context, a: types.Type, b: types.Type) -> Lowering:
        vector_type = a if isinstance(a, Vector) else b

        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
        ) -> ir.Value:
            left = _broadcast_scalar(context, builder, args[0], a, vector_type)
            right = _broadcast_scalar(context, builder, args[1], b, vector_type)
            return emit_instruction(builder, left, right)

        result_type = Vector(types.boolean, vector_type.lane_count) if returns_mask else vector_type
        return result_type(a, b), generate_code

    @overload(python_operator)
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        # Numba requires this signature to equal the lambda's, annotations included.
        if isinstance(a, Vector) or isinstance(b, Vector):
            return lambda a, b: apply_operator(a, b)
        return None


_FMA_FLAGS = ["contract"]  # allows a * b + c to become one instruction
_define_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FMA_FLAGS))
_define_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FMA_FLAGS))
_define_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FMA_FLAGS))
_define_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_operator(operator.and_, lambda builder, a, b: builder.and_(a, b))
_define_operator(operator.or_, lambda builder, a, b: builder.or_(a, b))
_define_comparison = partial(_define_operator, returns_mask=True)
_define_comparison(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_define_comparison(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define_comparison(operator.ne, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))
_define_comparison(operator.eq, lambda builder, a, b: builder.icmp_unsigned("==", a, b))


@njit(inline="always")
def divide_up(numerator: int, denominator: int) -> int:
    """Return `numerator` / `denominator`, rounded up to an integer."""
    return -(-numerator // denominator)


@njit(inline="always")
def allocate_aligned(size: int) -> FloatArray:
    """Return `size` uninitialized floats that start on a cache line.

    A load that spans two cache lines costs twice as much.
    """
    buffer = np.empty(size + 16, np.float32)
    offset = -np.int64(buffer.ctypes.data // 4) % 16
    return buffer[offset : offset + size]


# Elementary functions of float32 vectors. The C library's are not vectorized.


def _compute_tanh_coefficients(depth: int) -> tuple[tuple[float, ...], ...]:
    """Return the numerator and denominator of tanh(x) / x, as polynomials in x².

    They come from `depth` levels of Lambert's continued fraction, 1 / (1 + x² / (3 + x² / …)). The
    coefficient of the highest power is first.
    """
    numerator = Polynomial([1])
    denominator = Polynomial([2 * depth + 1])
    for odd in range(2 * depth - 1, 0, -2):
        next_denominator = odd * denominator + Polynomial([0, 1]) * numerator
        numerator = denominator
        denominator = next_denominator
    scale = denominator.coef[0]
    return tuple(tuple((part.coef[::-1] / scale).tolist()) for part in (numerator, denominator))


_TANH_NUMERATOR, _TANH_DENOMINATOR = _compute_tanh_coefficients(13)
# The Taylor series of 2 ** -x, with the highest power first.
_EXP2_SERIES = tuple((-math.log(2)) ** n / math.factorial(n) for n in range(6, -1, -1))
# A float32 this large has no fractional bits, so adding it rounds to an integer.
_ROUNDING_CONSTANT = 1.5 * 2**23


@njit(inline="always")
def tanh(x: Vector) -> Vector:
    """Return the hyperbolic tangent of `x`, within 4e-7. A NaN propagates."""
    x = where(x > 9.0, 9.0, x)
    x = where(x < -9.0, -9.0, x)
    square = x * x
    numerator = square * _TANH_NUMERATOR[0] + _TANH_NUMERATOR[1]
    denominator = square * _TANH_DENOMINATOR[0] + _TANH_DENOMINATOR[1]
    for index in range(2, len(_TANH_NUMERATOR)):
        numerator = numerator * square + _TANH_NUMERATOR[index]
    for index in range(2, len(_TANH_DENOMINATOR)):
        denominator = denominator * square + _TANH_DENOMINATOR[index]
    return x * numerator / denominator


@njit(inline="always")
def sigmoid(x: Vector) -> Vector:
    return tanh(x * 0.5) * 0.5 + 0.5


@njit(inline="always")
def exp2_negative(x: Vector) -> Vector:
    """Return 2 ** -x for `x` >= 0, within 2e-7. A NaN is treated as a large value."""
    x = where(x < 60.0, x, 60.0)
    exponent = _ROUNDING_CONSTANT - (x + _ROUNDING_CONSTANT)
    remainder = x + exponent
    series = remainder * _EXP2_SERIES[0] + _EXP2_SERIES[1]
    for index in range(2, len(_EXP2_SERIES)):
        series = series * remainder + _EXP2_SERIES[index]
    return series * _compute_power_of_two(exponent)


@njit
def exp_negative(x: Vector) -> Vector:
    """Return exp(-x) for `x` >= 0. A NaN propagates."""
    return where(x != x, x, exp2_negative(x * (1 / math.log(2))))


@njit(inline="always")
def log(x: Vector) -> Vector:
    """Return the natural logarithm of `x`, which must be positive and not subnormal.

    The logarithm of the mantissa m is 2 atanh((m - 1) / (m + 1)), computed by its series.
    """
    mantissa, exponent = _split_exponent(x)
    is_large = mantissa > math.sqrt(2)
    mantissa = where(is_large, mantissa * 0.5, mantissa)
    exponent = where(is_large, exponent + 1.0, exponent)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = (((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2.0
    return ratio * series + exponent * math.log(2)


# Matrix operations for use inside kernels, where the overhead of a BLAS call would dominate.

# Six rows of accumulators must fit in the registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
_STRIP_SIZE = 64 if HAS_AVX512 else 16
_load, _splat = define_load_and_splat(_STRIP_SIZE)
# A strip of `b` should stay in the L1 cache, and a block of `a` in the L2 cache.
_TERMS_PER_BLOCK = 256
_ROWS_PER_BLOCK = 192
_REGISTER_LANES = 16 if HAS_AVX512 else 8
TILE_SIZE = 16
"""The side of the square tiles in which `transpose_rows` works."""


@njit_internal
def multiply_matrices(a: FloatArray, b: FloatArray, out: FloatArray, column_count: int) -> None:
    """Write the first `column_count` columns of `a @ b` to `out`.

    The rows of `b` and `out` must be padded to a multiple of 64. `a` may have any strides.
    """
    for row in range(0, len(a), _ROWS_PER_BLOCK):
        _multiply_block(a[row : row + _ROWS_PER_BLOCK], b, out[row:], column_count)


@njit_internal
def _multiply_block(a: FloatArray, b: FloatArray, out: FloatArray, column_count: int) -> None:
    """Multiply as `multiply_matrices` does, unrolled over six rows of `a`."""
    row_count = np.uint64(a.shape[0])
    term_count = a.shape[1]
    for first_term in range(0, term_count, _TERMS_PER_BLOCK):
        for column in range(0, column_count, _STRIP_SIZE):
            for row0 in range(np.uint64(0), row_count, np.uint64(6)):
                # Past the end, the last row is repeated. Adding a comparison avoids a branch.
                row1 = row0 + np.uint64(row0 + np.uint64(1) < row_count)
                row2 = row1 + np.uint64(row1 + np.uint64(1) < row_count)
                row3 = row2 + np.uint64(row2 + np.uint64(1) < row_count)
                row4 = row3 + np.uint64(row3 + np.uint64(1) < row_count)
                row5 = row4 + np.uint64(row4 + np.uint64(1) < row_count)
                sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = _splat(np.float32(0))
                if first_term:
                    sum0 = _load(out, (row0, column))
                    sum1 = _load(out, (row1, column))
                    sum2 = _load(out, (row2, column))
                    sum3 = _load(out, (row3, column))
                    sum4 = _load(out, (row4, column))
                    sum5 = _load(out, (row5, column))
                end_term = min(first_term + _TERMS_PER_BLOCK, term_count)
                for term in range(np.uint64(first_term), np.uint64(end_term)):
                    b_strip = _load(b, (term, column))
                    sum0 = sum0 + a[row0, term] * b_strip
                    sum1 = sum1 + a[row1, term] * b_strip
                    sum2 = sum2 + a[row2, term] * b_strip
                    sum3 = sum3 + a[row3, term] * b_strip
                    sum4 = sum4 + a[row4, term] * b_strip
                    sum5 = sum5 + a[row5, term] * b_strip
                store(out, (row0, column), sum0)
                store(out, (row1, column), sum1)
                store(out, (row2, column), sum2)
                store(out, (row3, column), sum3)
                store(out, (row4, column), sum4)
                store(out, (row5, column), sum5)


@njit_internal
def transpose_rows(source: FloatArray, rows: IntArray, column_count: int, out: FloatArray) -> None:
    """Set `out[c, r] = source[rows[r], c]` for each c below `column_count`."""
    tiled_row_count = len(rows) // TILE_SIZE * TILE_SIZE
    tiled_column_count = column_count // TILE_SIZE * TILE_SIZE
    for row in range(0, tiled_row_count, TILE_SIZE):
        for column in range(0, tiled_column_count, TILE_SIZE):
            _transpose_tile(source, rows, out, row, column)
    # The elements outside whole tiles.
    first_row = 0 if tiled_column_count < column_count else tiled_row_count
    for row in range(first_row, len(rows)):
        first_column = tiled_column_count if row < tiled_row_count else 0
        for column in range(first_column, column_count):
            out[column, row] = source[rows[row], column]


@njit_internal
def erase_layout(matrix: FloatArray) -> FloatArray:
    """Return a view of `matrix` whose Numba type has any layout, so that callees compile once."""
    return as_strided(matrix, matrix.shape, matrix.strides)


@intrinsic
def _transpose_tile(
    _: Context,
    source: types.Array,
    rows: types.Array,
    out: types.Array,
    first_row: types.Integer,
    first_column: types.Integer,
) -> Lowering:
    """Transpose the tile at `first_row` and `first_column`, as `transpose_rows` does.

    A register holds several 4 × 4 blocks side by side, since shuffles within four lanes are the
    cheapest.
    """

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> None:
        source_arg, rows_arg, out_arg = zip(signature.args[:3], args[:3], strict=True)
        tile_row, tile_column = args[3:]
        lanes = _REGISTER_LANES

        def get_pointer(array: tuple[types.Array, ir.Value], *index: ir.Value) -> ir.Value:
            return _get_element_pointer(context, builder, *array, index)

        def add_offset(start: ir.Value, offset: int) -> ir.Value:
            return builder.add(start, cgutils.intp_t(offset))

        def shuffle_lanes(a: ir.Value, b: ir.Value, indices: list[int]) -> ir.Value:
            return builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(indices))(indices))

        def concatenate_vectors(vectors: IRValues) -> ir.Value:
            if len(vectors) == 1:
                return vectors[0]
            middle = len(vectors) // 2
            left = concatenate_vectors(vectors[:middle])
            right = concatenate_vectors(vectors[middle:])
            return shuffle_lanes(left, right, list(range(4 * len(vectors))))

        def load_four_floats(row: ir.Value, column: int) -> ir.Value:
            pointer = get_pointer(source_arg, row, add_offset(tile_column, column))
            vector_pointer = builder.bitcast(pointer, ir.VectorType(ir.FloatType(), 4).as_pointer())
            return builder.load(vector_pointer, align=1)

        source_rows = [
            builder.load(get_pointer(rows_arg, add_offset(tile_row, offset)))
            for offset in range(TILE_SIZE)
        ]
        # These interleave the low and the high halves of each four lanes of two registers.
        unpack_low = [n // 4 * 4 + n % 4 // 2 + n % 2 * lanes for n in range(lanes)]
        unpack_high = [index + 2 for index in unpack_low]
        for column, row in product(range(0, TILE_SIZE, 4), range(0, TILE_SIZE, lanes)):
            registers = []
            for offset in range(4):
                block_rows = source_rows[row + offset : row + lanes : 4]
                parts = [load_four_floats(source_row, column) for source_row in block_rows]
                registers.append(concatenate_vectors(parts))
            for _ in range(2):  # interleaving twice transposes each block
                registers = [
                    shuffle_lanes(registers[n], registers[n + 2], indices)
                    for n in (0, 1)
                    for indices in (unpack_low, unpack_high)
                ]
            for offset, register in enumerate(registers):
                out_row = add_offset(tile_column, column + offset)
                pointer = get_pointer(out_arg, out_row, add_offset(tile_row, row))
                vector_pointer = builder.bitcast(pointer, register.type.as_pointer())
                builder.store(register, vector_pointer, align=1)

    return types.void(source, rows, out, types.intp, types.intp), generate_code
