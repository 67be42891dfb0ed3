"""The device functions that turn projections into gates, with each token's values in one thread.

Sinkhorn's iterations are a long chain of dependent steps, and a step is quickest when no thread waits for another. As
in `arithmetic.py`, every multiply-add is explicit, so that all kernels get the same bits.
"""

import triton
import triton.language as tl

from rorqual.ops.common.launch import IS_INTERPRETED
from rorqual.ops.mhc.arithmetic import ProjectionArgs, sum_pairwise


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Computes 1 / x to within one unit in the last place. A division would also check the range, which is slower."""
    if IS_INTERPRETED:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return _reciprocal(1 + tl.exp(-x))


@triton.jit
def sum_terms(projections: ProjectionArgs, tokens: tl.tensor, columns: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Adds up the terms of some columns. `tokens` and `columns` are [num_rows, 1], and `terms` is [1, block_terms]."""
    ptrs = projections.terms_ptr + (tokens * projections.num_terms * projections.num_columns + columns)
    return sum_pairwise(tl.load(ptrs + terms * projections.num_columns, mask=terms < projections.num_terms, other=0.0))


@triton.jit
def compute_gates(totals: tl.tuple, projections: ProjectionArgs) -> tl.tuple:
    """Converts a tuple of the summed columns of the projections to a tuple of all gates."""
    HC_MULT: tl.constexpr = projections.hc_mult
    inv_rms = tl.rsqrt(tl.fma(totals[len(totals) - 1], 1 / projections.residual_size, projections.norm_eps))
    logits: tl.tuple = ()
    for i in tl.static_range(projections.num_gates):
        scale = tl.load(projections.scale_ptr + min(i // HC_MULT, 2))
        logits += (tl.fma(totals[i], scale * inv_rms, tl.load(projections.base_ptr + i)),)

    gates: tl.tuple = ()
    for i in tl.static_range(HC_MULT):
        gates += (_sigmoid(logits[i]) + projections.hc_eps,)
    if projections.num_gates > HC_MULT:
        for i in tl.static_range(HC_MULT, 2 * HC_MULT):
            gates += (2 * _sigmoid(logits[i]),)
        gates += _sinkhorn(logits[2 * HC_MULT :], projections.hc_eps, HC_MULT, projections.sinkhorn_iters)
    return gates


@triton.jit
def _sinkhorn(logits: tl.tuple, eps: float, SIZE: tl.constexpr, NUM_ITERS: tl.constexpr) -> tl.tuple:
    """Normalizes a row-major square matrix's rows and columns in turn, starting with a softmax over each row.

    The matrix stays fixed. Each step only updates the divisors of its rows, or those of its columns.
    """
    matrix: tl.tuple = ()
    ones: tl.tuple = ()
    for row in tl.static_range(SIZE):
        matrix += _softmax(logits[row * SIZE : (row + 1) * SIZE], eps)
        ones += (logits[0] * 0 + 1,)

    row_divisors = ones
    column_divisors = _update_divisors(matrix, ones, row_divisors, eps, 1, SIZE)
    for _ in range(NUM_ITERS - 1):
        row_divisors = _update_divisors(matrix, row_divisors, column_divisors, eps, SIZE, 1)
        column_divisors = _update_divisors(matrix, column_divisors, row_divisors, eps, 1, SIZE)

    normalized: tl.tuple = ()
    for row in tl.static_range(SIZE):
        for column in tl.static_range(SIZE):
            value = matrix[row * SIZE + column] * _reciprocal(row_divisors[row])
            normalized += (value * _reciprocal(column_divisors[column]),)
    return normalized


@triton.jit
def _softmax(logits: tl.tuple, eps: float) -> tl.tuple:
    """Returns the softmax plus `eps`."""
    max_logit = logits[0]
    for i in tl.static_range(1, len(logits)):
        max_logit = tl.maximum(max_logit, logits[i])
    exps: tl.tuple = ()
    total = 0.0
    for i in tl.static_range(len(logits)):
        exps += (tl.exp(logits[i] - max_logit),)
        total += exps[i]
    probs: tl.tuple = ()
    for i in tl.static_range(len(logits)):
        probs += (tl.fma(exps[i], _reciprocal(total), eps),)
    return probs


@triton.jit
def _update_divisors(
    matrix: tl.tuple,
    divisors: tl.tuple,
    other_divisors: tl.tuple,
    eps: float,
    STRIDE: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
) -> tl.tuple:
    """Multiplies the divisor of each row, or of each column, by the sum of its normalized values plus `eps`."""
    factors: tl.tuple = ()
    for j in tl.static_range(len(divisors)):
        factors += (_reciprocal(other_divisors[j]),)
    new_divisors: tl.tuple = ()
    for i in tl.static_range(len(divisors)):
        total = divisors[i] * eps
        for j in tl.static_range(len(divisors)):
            total = tl.fma(matrix[i * STRIDE + j * OTHER_STRIDE], factors[j], total)
        new_divisors += (total,)
    return new_divisors
