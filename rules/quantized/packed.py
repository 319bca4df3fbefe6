"""Weights that are packed several to a byte, and the product by them."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.common.surrogates import surrogate
from onnx_autodiff.rules.math.linalg import as_rows
from onnx_autodiff.rules.quantized.affine import dequantize

# The most weights that are unpacked at once: 32 MiB. A language model's head can have thirty times as many.
_CHUNK = 2**23


# Above accuracy level 1, the kernel may round its activations.
@surrogate("com.microsoft::MatMulNBits", rounds=lambda node: node.attributes.get_int("accuracy_level", 0) > 1)
def matmul_n_bits(
    op: Builder,
    node: ir.Node,
    a: Expr,
    b: Expr,
    scales: Expr,
    zero_points: Expr | None = None,
    g_idx: Expr | None = None,
    bias: Expr | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Expr:
    if g_idx is not None or weight_prepacked:
        raise Unsupported("its weights are reordered; quantize them without g_idx and weight_prepacked")
    blocks, step = -(-K // block_size), max(_CHUNK // K, 1)
    rows = a.reshape([-1, K]) if a.facts.rank is None else as_rows(a)
    if padding := blocks * block_size - K:
        rows = op.Pad(rows, [0, 0, 0, padding])
    # Moving the activations to the order of the planes is cheaper than interleaving the planes.
    count, per_byte = rows.shape[0], _per_byte(bits)
    if per_byte > 1:
        rows = rows.reshape([count, (K + padding) // per_byte, per_byte]).mT.reshape([count, K + padding])
    stored = [b.reshape([N, blocks * block_size // per_byte]), scales.reshape([N, blocks])]
    stored += [] if zero_points is None else [_zero_points_by_row(zero_points, N, blocks, bits)]
    products = []
    for start in range(0, N, step):
        chunk = stored if step >= N else [x.slice(0, start, start + step) for x in stored]
        products.append(op.Gemm(rows, _by_planes(*chunk, bits=bits).cast(a.dtype), transB=1))
    y = op.concat(products, 1)
    y = y.reshape(
        op.concat([op.Shape(a, end=-1), op.pack([N])]) if a.facts.rank is None else [*a.shape[:-1], N]
    )
    return y if bias is None else y + bias


@surrogate("com.microsoft::GatherBlockQuantized")
def gather_block_quantized(
    op: Builder,
    node: ir.Node,
    table: Expr,
    indices: Expr,
    scales: Expr,
    zero_points: Expr | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Expr:
    if table.dtype != ir.DataType.UINT8:
        real = dequantize(table, scales, zero_points, quantize_axis, block_size)
    elif (shape := table.facts.static_shape) and len(shape) == 2:
        real = dequantize_packed(
            table, scales, zero_points, (shape[0], shape[1] * 8 // bits), bits, block_size
        )
    else:
        raise Unsupported("its packed table is not a matrix of a fixed size; quantize it to int4")
    return real.cast(scales.dtype).take(indices, gather_axis)


def dequantize_packed(
    packed: Expr, scales: Expr, zero_points: Expr | None, shape: tuple[int, int], bits: int, block_size: int
) -> Expr:
    """Return a matrix in float32, whose rows are packed and have a scale for each block."""
    rows, columns = shape
    blocks = -(-columns // block_size)
    by_row = packed.reshape([rows, blocks * block_size // _per_byte(bits)])
    codes = _interleaved(by_row, bits).reshape([rows, blocks, block_size])
    zeros = _zero_points(packed.op, zero_points, rows, blocks, bits)
    weight = dequantize(codes, scales.reshape([rows, blocks, 1]), zeros.unsqueeze(2))
    return weight.reshape([rows, blocks * block_size]).slice(1, 0, columns)


def _by_planes(packed: Expr, scales: Expr, zero_points: Expr | None = None, *, bits: int) -> Expr:
    """Return the weights in float32. A row has the lowest number of each byte, then the next, and so on."""
    op, (rows, blocks), per_byte = packed.op, scales.facts.static_shape or (0, 0), _per_byte(bits)
    groups = rows * blocks * per_byte

    def for_each_plane(x: Expr) -> Expr:
        return op.concat([x] * per_byte, 1).reshape([groups])

    codes = op.concat(_planes(packed, bits), 1)
    grouped, steps = codes.reshape([groups, -1]), for_each_plane(scales.cast(FLOAT))
    zeros = for_each_plane(_zero_points(op, zero_points, rows, blocks, bits))
    if zeros.dtype == ir.DataType.UINT8:
        return op.DequantizeLinear(grouped, steps, zeros, axis=0).reshape_as(codes)
    return dequantize(grouped, steps, zeros, axis=0).reshape_as(codes)


def _zero_points(op: Builder, given: Expr | None, rows: int, blocks: int, bits: int) -> Expr:
    """Return one for each block. Those that are integers come packed."""
    if given is None:
        return op.full([rows, blocks], 2 ** (bits - 1), ir.DataType.UINT8)
    by_row = _zero_points_by_row(given, rows, blocks, bits)
    return _interleaved(by_row, bits).slice(1, 0, blocks) if given.dtype == ir.DataType.UINT8 else by_row


def _zero_points_by_row(given: Expr, rows: int, blocks: int, bits: int) -> Expr:
    is_packed = given.dtype == ir.DataType.UINT8
    return given.reshape([rows, -(-blocks // _per_byte(bits)) if is_packed else blocks])


def _planes(packed: Expr, bits: int) -> list[Expr]:
    """Return the numbers at each place of the bytes, from the lowest bit up."""
    op = packed.op
    shifted = [op.BitShift(packed, n, direction="RIGHT") if n else packed for n in range(0, 8, bits)]
    return [*(op.BitwiseAnd(x, 2**bits - 1) for x in shifted[:-1]), shifted[-1]]


def _interleaved(packed: Expr, bits: int) -> Expr:
    rows, columns = packed.shape
    planes = [plane.unsqueeze(2) for plane in _planes(packed, bits)]
    return packed.op.concat(planes, 2).reshape([rows, columns * _per_byte(bits)])


def _per_byte(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise Unsupported(f"its weights have {bits} bits; quantize them to 2, 4 or 8")
    return 8 // bits
