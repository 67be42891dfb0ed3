"""The portable kernels and the launchers of mHC. `reference.py` describes the pre, post and comb gates.

`hc_pre` adds the output, projects the residual, and collapses it, each in its own kernel. Hopper's kernels in `sm90.py`
do the first two in one pass. If the pre gates are given they also collapse, which leaves only the norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.device.target import current_target
from rorqual.ops.common.arithmetic import dot, exponent_to_scale, quantize_fp8, round_to_dtype
from rorqual.ops.common.formats import LinearInput
from rorqual.ops.common.launch import import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.linear.matmul_loops import ActivationArgs, allocate_fp8_activations, build_activation_args
from rorqual.ops.mhc.arithmetic import (
    OutputArgs,
    ProjectionArgs,
    ResidualArgs,
    add_output,
    build_output_args,
    build_projection_args,
    build_residual_args,
    collapse,
    load_copies,
    load_gates,
    load_output,
    mix_copies,
    store_copies,
    sum_pairwise,
    unbind,
)
from rorqual.ops.mhc.gates import compute_gates, sum_terms
from rorqual.ops.mhc.reference import FP8_GROUP_SIZE, ExpertOutputs, HyperConnection, Projections
from rorqual.ops.norm import RMSNorm
from rorqual.sizes import cdiv

_CHANNELS_PER_TERM = 512  # A term of the portable projections covers this many channels of one copy.
TUNE = {"hopper": True, "block_m": 64, "split": 8, "k2_warps": 4, "k2_vec": 8, "early": False}


def hc_pre(
    residual: Tensor,
    output: Tensor | ExpertOutputs | None,
    gates: Tensor | Projections | None,
    hc: HyperConnection,
    norm: RMSNorm,
    reads_with_own_gates: bool,
    fp8_group_size: int,
) -> tuple[Tensor, LinearInput, Projections]:
    """Widens smaller FP8 groups to 128 channels. `Fp8Activations` explains why that is harmless."""
    sm90 = import_sm90_kernels("mhc") if _use_sm90(residual) else None
    if isinstance(gates, Projections) and not (sm90 and sm90.can_compute_gates(residual, output)):
        gates = hc_gates(gates)
    if output is not None and not (sm90 and sm90.can_add(residual, output)):
        assert isinstance(gates, Tensor)
        residual = hc_post(residual, output, gates)
        output = None

    collapsed = None
    if sm90:
        residual, terms, collapsed = sm90.update_and_project(residual, output, gates, hc, not reads_with_own_gates)
    else:
        terms = _project(residual, hc)

    projections = Projections(terms, hc, norm.eps)
    if collapsed is not None:
        x = _collapse(collapsed, None, norm, fp8_group_size)
    else:
        x = _collapse(residual, projections if reads_with_own_gates else gates, norm, fp8_group_size)
    return residual, x, projections


def _use_sm90(residual: Tensor) -> bool:
    _, hc_mult, hidden_size = residual.shape
    is_released_shape = hc_mult == 4 and hidden_size % 128 == 0 and residual.dtype == torch.bfloat16
    return TUNE["hopper"] and is_released_shape and current_target().is_hopper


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
        x = tl.load(x_ptrs + channels[None, :], mask=(tokens < num_tokens) & (channels[None, :] < WIDTH), other=0.0)
        squares = tl.fma(x.to(tl.float32), x.to(tl.float32), squares)
        weight_mask = (columns < NUM_GATES) & (channels[:, None] < WIDTH)
        for piece in tl.static_range(NUM_PIECES):
            piece_ptrs = weight_ptrs + piece * NUM_GATES * residual.hc_mult * WIDTH + channels[:, None]
            products = dot(x, tl.load(piece_ptrs, mask=weight_mask, other=0.0), products)

    out_ptrs = out_ptr + (tokens * tl.num_programs(1) + term) * NUM_COLUMNS + columns
    tl.store(out_ptrs, tl.where(columns < NUM_GATES, products, sum_pairwise(squares)), mask=tokens < num_tokens)


def _project(residual: Tensor, hc: HyperConnection) -> Tensor:
    """Launches `_hc_project_kernel`, and returns the terms of the projections."""
    num_tokens, hc_mult, hidden_size = residual.shape
    num_gates = hc.base.shape[0]
    num_terms = hc_mult * cdiv(hidden_size, _CHANNELS_PER_TERM)
    num_columns = next_power_of_2(num_gates + 1, minimum=16)
    out = residual.new_empty(num_tokens, num_terms, num_columns, dtype=torch.float32)

    # A larger tile reads the weights less often. Float32 and more copies leave no room for one.
    is_narrow = hc_mult <= 4 and residual.dtype != torch.float32
    block_m = TUNE["block_m"] if is_narrow and num_tokens > 512 else 16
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
        num_warps=8 if block_m == 128 else 4,
    )
    return out


@triton.jit
def _hc_collapse_kernel(
    residual: ResidualArgs,
    gates_ptr: tl.tensor | None,  # [num_tokens, num_gates] float32
    gates_stride: int,
    gate: ProjectionArgs | None,
    norm_weight_ptr: tl.tensor,  # [hidden_size] float32
    norm_eps: float,
    out_ptr: tl.tensor,  # [num_tokens, hidden_size] in the model's dtype
    fp8_out: ActivationArgs | None,  # [num_tokens, hidden_size] FP8
    HAS_TOKEN_SCALE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Each program collapses and normalizes one token's residual. The grid is (num_tokens,).

    The pre gates are given, or are computed from `gate`. With neither, the residual is one copy that is collapsed
    already. The channels are a tuple of [BLOCK_GROUPS, 128] blocks, which avoids padding them to a power of two.
    """
    WIDTH: tl.constexpr = residual.hidden_size
    BLOCK_SIZE: tl.constexpr = BLOCK_GROUPS * 128
    NUM_BLOCKS: tl.constexpr = (WIDTH + BLOCK_SIZE - 1) // BLOCK_SIZE
    # The last tokens come first, because the previous kernel has just left them in L2.
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    block_groups = tl.arange(0, BLOCK_GROUPS)[:, None]
    block_channels = block_groups * 128 + tl.arange(0, 128)[None, :]
    norm_weights: tl.tuple = ()
    for block in tl.static_range(NUM_BLOCKS):
        channels = block * BLOCK_SIZE + block_channels
        norm_weights += (tl.load(norm_weight_ptr + channels, mask=channels < WIDTH, other=0.0),)
    if gate is not None:
        scale = tl.load(gate.scale_ptr)
        bases = load_gates(gate.base_ptr, residual.hc_mult)

    pdl_wait()
    if gate is not None:
        terms = tl.arange(0, gate.block_terms)
        term_ptrs = gate.terms_ptr + (token * gate.num_terms + terms) * gate.num_columns
        projections: tl.tuple = ()
        for i in tl.static_range(residual.hc_mult):
            projections += (tl.load(term_ptrs + i, mask=terms < gate.num_terms, other=0.0),)
        residual_squares = tl.load(term_ptrs + gate.num_columns - 1, mask=terms < gate.num_terms, other=0.0)
    elif gates_ptr is not None:
        pre_gates = load_gates(gates_ptr + token * gates_stride, residual.hc_mult)
    copies_by_block: tl.tuple = ()
    for block in tl.static_range(NUM_BLOCKS):
        channels = block * BLOCK_SIZE + block_channels
        copies_by_block += (load_copies(residual, token, channels, channels < WIDTH),)

    if gate is not None:
        scale *= tl.rsqrt(tl.sum(residual_squares) / gate.residual_size + gate.norm_eps)
        pre_gates = ()
        for i in tl.static_range(residual.hc_mult):
            pre_gates += (tl.sigmoid(tl.fma(tl.sum(projections[i]), scale, bases[i])) + gate.hc_eps,)

    squares = 0.0
    magnitudes = 0.0
    weighted: tl.tuple = ()
    for block in tl.static_range(NUM_BLOCKS):
        copies = copies_by_block[block]
        collapsed = (copies[0] if gate is None and gates_ptr is None else collapse(copies, pre_gates)).to(tl.float32)
        squares = tl.fma(collapsed, collapsed, squares)
        weighted += (collapsed * norm_weights[block],)
        magnitudes = tl.maximum(magnitudes, tl.abs(weighted[block]))

    if HAS_TOKEN_SCALE:
        total, token_amax = tl.reduce((tl.ravel(squares), tl.ravel(magnitudes)), 0, _combine_sum_and_max)
    else:
        total = tl.sum(tl.ravel(squares))
    inv_rms = tl.rsqrt(tl.fma(total, 1 / WIDTH, norm_eps))

    for block in tl.static_range(NUM_BLOCKS):
        if tl.num_programs(1) == 1 or tl.program_id(1) == block:
            amax = token_amax if HAS_TOKEN_SCALE else tl.max(tl.abs(weighted[block]), 1, keep_dims=True)
            groups = block * BLOCK_GROUPS + block_groups
            _store_input(weighted[block], inv_rms, amax, out_ptr, fp8_out, token, groups, WIDTH)


@triton.jit
def _store_input(
    weighted: tl.tensor,  # [num_groups, 128] float32, the collapsed residual times the norm's weights
    inv_rms: tl.tensor,
    amax: tl.tensor,  # The largest magnitude of `weighted` that shares an FP8 scale with each group.
    out_ptr: tl.tensor,
    fp8_out: ActivationArgs | None,
    token: tl.tensor,
    groups: tl.tensor,  # [num_groups, 1] int32
    WIDTH: tl.constexpr,
) -> None:
    """Normalizes some channels of a sublayer's input, and stores them in each of its forms."""
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    channels = groups * 128 + tl.arange(0, 128)[None, :]
    x = round_to_dtype(weighted * inv_rms, DTYPE)
    tl.store(out_ptr + token * WIDTH + channels, x, mask=channels < WIDTH)
    if fp8_out is not None:
        # Rounding keeps the order of magnitudes, so this is exactly the largest one in `x`.
        _, exponents = quantize_fp8(tl.broadcast_to(round_to_dtype(amax * inv_rms, DTYPE), groups.shape))
        values = (x * exponent_to_scale(2 * 127 - exponents)).to(tl.float8e4nv)
        tl.store(fp8_out.values_ptr + token * WIDTH + channels, values, mask=channels < WIDTH)
        scale_ptrs = fp8_out.scales_ptr + groups * fp8_out.scale_stride + token
        tl.store(scale_ptrs, exponent_to_scale(exponents), mask=groups * 128 < WIDTH)


@triton.jit
def _combine_sum_and_max(
    left_sum: tl.tensor, left_max: tl.tensor, right_sum: tl.tensor, right_max: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return left_sum + right_sum, tl.maximum(left_max, right_max)


def _collapse(residual: Tensor, gates: Tensor | Projections | None, norm: RMSNorm, fp8_group_size: int) -> LinearInput:
    """Launches `_hc_collapse_kernel`, whose tiles must not depend on the batch, since they order its sums."""
    num_tokens, _, hidden_size = residual.shape
    values = residual.new_empty(num_tokens, hidden_size)
    fp8 = allocate_fp8_activations(values, hidden_size) if fp8_group_size else None
    pre_gates = gates if isinstance(gates, Tensor) else None
    num_warps = TUNE["k2_warps"]
    launch(
        _hc_collapse_kernel,
        (num_tokens, cdiv(hidden_size, 32 * num_warps * TUNE["k2_vec"]) if num_tokens <= TUNE["split"] else 1),
        build_residual_args(residual),
        pre_gates,
        0 if pre_gates is None else pre_gates.stride(0),
        build_projection_args(gates) if isinstance(gates, Projections) else None,
        norm.weight,
        norm.eps,
        values,
        None if fp8 is None else build_activation_args(fp8),
        HAS_TOKEN_SCALE=fp8_group_size > FP8_GROUP_SIZE,
        BLOCK_GROUPS=num_warps * TUNE["k2_vec"] // 4,
        num_warps=num_warps,
    )
    return LinearInput(values, fp8)


def hc_collapse(residual: Tensor, gates: Tensor, norm: RMSNorm) -> Tensor:
    return _collapse(residual, gates, norm, fp8_group_size=0).values


@triton.jit(do_not_specialize=["num_tokens"])
def _hc_gates_kernel(
    projections: ProjectionArgs,
    out_ptr: tl.tensor,  # [num_tokens, num_gates] float32
    num_tokens: int,
    BLOCK_M: tl.constexpr,
) -> None:
    """Each program computes all gates of BLOCK_M tokens. The grid is (token tiles,)."""
    NUM_COLUMNS: tl.constexpr = projections.num_columns
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_M
    indices = tl.arange(0, BLOCK_M * NUM_COLUMNS)[:, None]
    index_tokens = tl.minimum(first_token + indices // NUM_COLUMNS, num_tokens - 1)

    pdl_wait()
    totals = sum_terms(projections, index_tokens, indices % NUM_COLUMNS, tl.arange(0, projections.block_terms)[None, :])
    gates = compute_gates(unbind(tl.reshape(totals, (BLOCK_M, NUM_COLUMNS))), projections)
    tokens = first_token + tl.arange(0, BLOCK_M)
    for i in tl.static_range(projections.num_gates):
        tl.store(out_ptr + tokens * projections.num_gates + i, gates[i], mask=tokens < num_tokens)


def hc_gates(projections: Projections) -> Tensor:
    num_tokens = projections.terms.shape[0]
    out = projections.terms.new_empty(num_tokens, projections.hc.base.shape[0])
    block_m = TUNE.get("gates_m", 4)
    grid = (cdiv(num_tokens, block_m),)
    launch(_hc_gates_kernel, grid, build_projection_args(projections), out, num_tokens, BLOCK_M=block_m, num_warps=1)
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
    values = load_output(output, token, channels, mask, WIDTH)
    copies = add_output(mix_copies(copies, gates), values, gates, out_ptr.dtype.element_ty)
    store_copies(copies, out_ptr, token, channels, mask, WIDTH)


def hc_post(residual: Tensor, output: Tensor | ExpertOutputs, gates: Tensor) -> Tensor:
    num_tokens, _, hidden_size = residual.shape
    out = residual.new_empty(residual.shape)
    max_block_size = 1024 if num_tokens > 32 else 256  # Few tokens need more programs to fill the GPU.
    block_size = next_power_of_2(hidden_size, maximum=max_block_size)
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
    block_size = next_power_of_2(hidden_size, maximum=1024)
    grid = (num_tokens, cdiv(hidden_size, block_size))
    launch(_hc_mean_kernel, grid, build_residual_args(residual), out, out.stride(0), BLOCK_SIZE=block_size)
    return out
