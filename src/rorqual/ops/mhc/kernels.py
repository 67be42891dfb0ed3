"""The launchers of mHC, and the portable kernels. `reference.py` describes the pre, post and comb gates.

`hc_pre` adds the output, projects the residual, and then runs the kernel in `collapse.py`. Hopper does the first two in
one pass (`sm90.py`).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.device.target import current_target
from rorqual.ops.common.arithmetic import dot
from rorqual.ops.common.formats import LinearInput
from rorqual.ops.common.launch import import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.mhc.arithmetic import (
    OutputArgs,
    ResidualArgs,
    add_output,
    build_output_args,
    build_residual_args,
    load_copies,
    load_gates,
    load_output,
    store_copies,
    sum_pairwise,
)
from rorqual.ops.mhc.collapse import launch_collapse
from rorqual.ops.mhc.gates import build_projection_args
from rorqual.ops.mhc.reference import ExpertOutputs, HyperConnection
from rorqual.ops.norm import RMSNorm
from rorqual.sizes import cdiv

_CHANNELS_PER_TERM = 512  # A term of the portable projections covers this many channels of one copy.
_MAX_BLOCK_SIZE = 1024  # A program of an elementwise kernel takes at most this many channels.
_MIN_ASYNC_DOT_ROWS = tl.constexpr(64)  # Hopper and Blackwell multiply tiles of this many rows asynchronously.
_MAX_SMALL_TILE_TOKENS = 512  # Up to here, the projection needs small tiles to fill the GPU.


def hc_pre(
    residual: Tensor,
    output: Tensor | ExpertOutputs | None,
    gates: Tensor | None,
    hc: HyperConnection,
    norm: RMSNorm,
    reads_with_own_gates: bool,
    fp8_group_size: int,
) -> tuple[Tensor, LinearInput, Tensor]:
    """Widens smaller FP8 groups to 128 channels. `Fp8Activations` explains why that is harmless."""
    sm90 = import_sm90_kernels("mhc") if _suits_sm90(residual) else None
    if output is not None and not (sm90 and sm90.can_add(output)):
        assert gates is not None
        residual = hc_post(residual, output, gates)
        output = None

    collapsed = None
    if sm90:
        residual, terms, collapsed = sm90.update_and_project(residual, output, gates, hc, not reads_with_own_gates)
    else:
        terms = _project(residual, hc)

    projections = build_projection_args(terms, hc, norm.eps)
    if collapsed is None:
        pre_gates = None if reads_with_own_gates else gates
        x, new_gates = launch_collapse(residual, pre_gates, projections, norm, fp8_group_size)
    else:
        x, new_gates = launch_collapse(collapsed, None, projections, norm, fp8_group_size)
    assert new_gates is not None
    return residual, x, new_gates


def _suits_sm90(residual: Tensor) -> bool:
    _, hc_mult, hidden_size = residual.shape
    is_supported = hc_mult == 4 and hidden_size % 128 == 0 and residual.dtype == torch.bfloat16
    return is_supported and current_target().is_hopper


def hc_collapse(residual: Tensor, gates: Tensor, norm: RMSNorm) -> Tensor:
    x, _ = launch_collapse(residual, gates, None, norm, fp8_group_size=0)
    return x.values


@triton.jit(do_not_specialize=["num_tokens"])
def _hc_project_kernel(
    residual: ResidualArgs,
    weight_ptr: tl.tensor,  # [NUM_PIECES, NUM_GATES, hc_mult, hidden_size] in the model's dtype
    out_ptr: tl.tensor,  # [num_tokens, num_terms, NUM_COLUMNS] float32
    num_tokens: int,
    NUM_GATES: tl.constexpr,
    NUM_PIECES: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    CHANNELS_PER_TERM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes one term of the projections of BLOCK_M tokens. The grid is (token tiles, num_terms)."""
    WIDTH: tl.constexpr = residual.hidden_size
    term = tl.program_id(1)
    copy_idx = term % residual.hc_mult
    first_channel = term // residual.hc_mult * CHANNELS_PER_TERM
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, NUM_COLUMNS)[None, :]
    x_ptrs = residual.values_ptr + tokens * residual.token_stride + copy_idx * residual.copy_stride
    weight_ptrs = weight_ptr + (columns * residual.hc_mult + copy_idx) * WIDTH

    pdl_wait()
    products = tl.zeros((BLOCK_M, NUM_COLUMNS), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for offset in range(0, min(CHANNELS_PER_TERM, WIDTH), BLOCK_K):
        channels = first_channel + offset + tl.arange(0, BLOCK_K)
        x_mask = (tokens < num_tokens) & (channels[None, :] < WIDTH)
        x = tl.load(x_ptrs + channels[None, :], mask=x_mask, other=0.0)
        x_to_square = x
        if BLOCK_M >= _MIN_ASYNC_DOT_ROWS:
            # If a tile also goes to registers, Triton refills its shared memory while an asynchronous dot still reads
            # it. So the tile is loaded again, with a cache hint that keeps the compiler from merging the two loads.
            x_to_square = tl.load(x_ptrs + channels[None, :], mask=x_mask, other=0.0, cache_modifier=".cg")
        squares = tl.fma(x_to_square.to(tl.float32), x_to_square.to(tl.float32), squares)
        weight_mask = (columns < NUM_GATES) & (channels[:, None] < WIDTH)
        for piece in tl.static_range(NUM_PIECES):
            piece_ptrs = weight_ptrs + piece * NUM_GATES * residual.hc_mult * WIDTH + channels[:, None]
            products = dot(x, tl.load(piece_ptrs, mask=weight_mask, other=0.0), products)

    out_ptrs = out_ptr + (tokens * tl.num_programs(1) + term) * NUM_COLUMNS + columns
    tl.store(out_ptrs, tl.where(columns < NUM_GATES, products, sum_pairwise(squares)), mask=tokens < num_tokens)


def _project(residual: Tensor, hc: HyperConnection) -> Tensor:
    """Launches `_hc_project_kernel`, and returns the projections that `gates.py` describes."""
    num_tokens, hc_mult, hidden_size = residual.shape
    num_gates = hc.base.shape[0]
    num_terms = hc_mult * cdiv(hidden_size, _CHANNELS_PER_TERM)
    num_columns = next_power_of_2(num_gates + 1, minimum=16)
    out = residual.new_empty(num_tokens, num_terms, num_columns, dtype=torch.float32)

    # A larger tile reads the weights less often. Float32 and more copies leave no room for one.
    is_narrow = hc_mult <= 4 and residual.dtype != torch.float32
    block_m = 64 if is_narrow and num_tokens > _MAX_SMALL_TILE_TOKENS else 16
    launch(
        _hc_project_kernel,
        (cdiv(num_tokens, block_m), num_terms),
        build_residual_args(residual),
        hc.projection.values,
        out,
        num_tokens,
        NUM_GATES=num_gates,
        NUM_PIECES=hc.projection.values.shape[0] // num_gates,
        NUM_COLUMNS=num_columns,
        CHANNELS_PER_TERM=_CHANNELS_PER_TERM,
        BLOCK_M=block_m,
        BLOCK_K=64 if is_narrow else 32,
        num_stages=6 if is_narrow and block_m == 16 else 3,
    )
    return out


@triton.jit
def _hc_post_kernel(
    residual: ResidualArgs,
    output: OutputArgs,
    gates_ptr: tl.tensor,  # [num_tokens, num_gates] float32
    gates_stride: int,
    out_ptr: tl.tensor,  # [num_tokens, hc_mult, hidden_size] in the model's dtype
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program computes BLOCK_SIZE channels of all copies of one token.

    The grid is (num_tokens, channel blocks).
    """
    HC_MULT: tl.constexpr = residual.hc_mult
    WIDTH: tl.constexpr = residual.hidden_size
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = channels < WIDTH
    copies = load_copies(residual, token, channels, mask)
    gates = load_gates(gates_ptr + token * gates_stride, HC_MULT * (HC_MULT + 2))
    copies = add_output(copies, load_output(output, token, channels, mask, WIDTH), gates)
    store_copies(copies, out_ptr, token, channels, mask, WIDTH)


def hc_post(residual: Tensor, output: Tensor | ExpertOutputs, gates: Tensor) -> Tensor:
    num_tokens, _, hidden_size = residual.shape
    out = residual.new_empty(residual.shape)
    block_size = next_power_of_2(hidden_size, maximum=_MAX_BLOCK_SIZE)
    grid = (num_tokens, cdiv(hidden_size, block_size))
    launch(
        _hc_post_kernel,
        grid,
        build_residual_args(residual),
        build_output_args(output),
        gates,
        gates.stride(0),
        out,
        BLOCK_SIZE=block_size,
    )
    return out


@triton.jit
def _hc_mean_kernel(
    residual: ResidualArgs,
    out_ptr: tl.tensor,  # [num_tokens, hidden_size] in the model's dtype
    out_stride: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program averages BLOCK_SIZE channels of one token. The grid is (num_tokens, channel blocks)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = channels < residual.hidden_size
    copies = load_copies(residual, token, channels, mask)
    total = copies[0].to(tl.float32)
    for i in tl.static_range(1, residual.hc_mult):
        total += copies[i].to(tl.float32)
    tl.store(out_ptr + token * out_stride + channels, total * (1 / residual.hc_mult), mask=mask)


def hc_mean(residual: Tensor, out: Tensor) -> Tensor:
    num_tokens, _, hidden_size = residual.shape
    block_size = next_power_of_2(hidden_size, maximum=_MAX_BLOCK_SIZE)
    grid = (num_tokens, cdiv(hidden_size, block_size))
    launch(_hc_mean_kernel, grid, build_residual_args(residual), out, out.stride(0), BLOCK_SIZE=block_size)
    return out
