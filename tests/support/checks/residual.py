"""Checks the operations on the residual: mHC, norms and Engram, and the RoPE tables."""

import torch
from torch.nn.functional import pad

from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.mhc import hc_post
from tests.support.tolerances import assert_rows_close


def check_hc_pre(launcher, reference, residual, output, gates, hc, norm, reads_with_own_gates, fp8_group_size):
    """Checks each result against the kernel's own earlier ones, so that no flipped rounding carries over."""
    options = (hc, norm, reads_with_own_gates, fp8_group_size)
    new_residual, x, new_gates = launcher(residual, output, gates, *options)
    assert_rows_close(new_residual, residual if output is None else hc_post.__wrapped__(residual, output, gates))

    _, expected_x, expected_gates = reference(new_residual, None, gates, *options)
    assert_rows_close(new_gates, expected_gates)
    assert_rows_close(x.values, expected_x.values)
    assert (x.fp8 is None) == (expected_x.fp8 is None)
    if x.fp8 is not None:
        hidden_size = residual.shape[2]
        group_size = hidden_size if fp8_group_size > 128 else 128
        expected_fp8 = Fp8Activations.quantize(pad(x.values, (0, -hidden_size % group_size)), group_size)
        assert torch.equal(x.fp8.float(), expected_fp8.float()[:, :hidden_size])
        assert torch.equal(x.fp8.scales, expected_fp8.scales.expand_as(x.fp8.scales))
    return new_residual, x, new_gates


def check_hc_mean(launcher, reference, residual, out):
    expected = reference(residual, out.new_empty(out.shape))
    assert_rows_close(launcher(residual, out), expected)
    return out


def check_rope_tables(launcher, reference, positions, inv_freq, compress_ratios):
    cos_sin, num_entries = launcher(positions, inv_freq, compress_ratios)
    expected_cos_sin, expected_num_entries = reference(positions, inv_freq, compress_ratios)
    assert_rows_close(cos_sin, expected_cos_sin)
    assert torch.equal(num_entries, expected_num_entries)
    return cos_sin, num_entries


CHECKS = {
    "rope_tables": check_rope_tables,
    "hc_mean": check_hc_mean,
    "hc_pre": check_hc_pre,
}
STATELESS_OPERATIONS = {
    "engram_gate",
    "hc_collapse",
    "hc_mean",
    "hc_post",
    "hc_pre",
    "rms_norm",
}
