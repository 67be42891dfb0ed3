"""What Hopper's two kernels for mHC share. `sm90.py` describes them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SLICE_SIZE = gl.constexpr(128)
NUM_PIECES = gl.constexpr(3)
MAX_GATES = gl.constexpr(24)  # A sublayer has this many. The head has only the first four.
NUM_COLUMNS = gl.constexpr(32)  # A term of the projections is one cache line.


class UpdateResults(NamedTuple):
    """The tensors that the kernels write. `residual_ptr` stands in for `collapsed_ptr` unless `collapses` is set."""

    residual_ptr: gl.tensor  # [num_tokens, 4, hidden_size] bfloat16, which is written only if there is an output to add
    terms_ptr: gl.tensor  # [num_tokens, num_slices, NUM_COLUMNS] float32
    collapsed_ptr: gl.tensor  # [num_tokens, 1, hidden_size] bfloat16, the sum of the new copies by the given pre gates
    collapses: gl.constexpr


@gluon.jit
def load_weights(weight_ptrs: gl.tensor, rows: gl.tensor, NUM_GATES: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """Loads rows of the left operand, given pointers into the first piece of the first gate."""
    gates = rows // 4
    pieces = rows % 4
    mask = (gates < NUM_GATES) & (pieces < NUM_PIECES)
    return gl.load(weight_ptrs + (pieces * NUM_GATES + gates) * (4 * WIDTH), mask=mask, other=0.0)


@gluon.jit
def sum_pieces(products: gl.tuple) -> gl.tensor:
    """Adds the products with the pieces of the weights, smallest first."""
    return products[0] + (products[1] + products[2])
