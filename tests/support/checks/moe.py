"""Checks the operations of the MoE layer and of the expert cache."""

import torch

from rorqual.ops.moe import group_by_expert
from tests.support.checks.common import (
    check_exact_outputs,
    check_outputs,
    clone_tensors,
)
from tests.support.tolerances import FP8_TOLERANCE, Tolerance, assert_rows_close


def check_swiglu(launcher, reference, gate_up, limit, topk_weights, fp8_group_size):
    tolerance = FP8_TOLERANCE if fp8_group_size else None
    return check_outputs(launcher, reference, gate_up, limit, topk_weights, fp8_group_size, tolerance=tolerance)


def assert_grouped(assignments, topk_indices, num_experts):
    expected = group_by_expert.__wrapped__(topk_indices, num_experts)
    num_listed = int(expected.expert_offsets[-1])
    assert torch.equal(assignments.expert_offsets, expected.expert_offsets)
    assert torch.equal(assignments.sorted_ids[:num_listed], expected.sorted_ids[:num_listed])
    assert assignments.work_counter.item() == 0


def check_route(launcher, reference, logits, router, batch):
    routing = launcher(logits, router, batch)
    topk_indices, topk_weights, assignments = routing
    assert_grouped(assignments, topk_indices, len(router.local_experts))

    expected_indices, expected_weights, _ = reference(logits, router, batch)
    is_same = (topk_indices == expected_indices).all(1)
    assert_rows_close(topk_weights[is_same], expected_weights[is_same])

    if not is_same.all():  # Experts may differ only if their scores are equal to within rounding.
        scores = (torch.nn.functional.softplus(logits).sqrt() + router.bias)[~is_same]
        chosen_scores = scores.gather(1, topk_indices[~is_same].long())
        expected_scores = scores.gather(1, expected_indices[~is_same].long())
        assert_rows_close(chosen_scores, expected_scores, Tolerance(worst=1e-6, mean=1e-6))
    return routing


def check_group_by_expert(launcher, reference, topk_indices, num_experts):
    actual = launcher(topk_indices, num_experts)
    assert_grouped(actual, topk_indices, num_experts)
    return actual


def check_moe_matmul(launcher, reference, x, weights, assignments):
    expected = reference(x, weights, assignments)
    return compare_defined_rows(launcher(x, weights, assignments), expected, assignments, has_earlier_pass=False)


def check_moe_down(launcher, reference, gate_up, weights, assignments, topk_weights, limit, fp8_group_size, out):
    args = (gate_up, weights, assignments, topk_weights, limit, fp8_group_size)
    expected = reference(*args, None if out is None else out.clone())
    return compare_defined_rows(launcher(*args, out), expected, assignments, has_earlier_pass=out is not None)


def compare_defined_rows(actual, expected, assignments, has_earlier_pass):
    offsets = assignments.expert_offsets
    defined_rows = assignments.sorted_ids[: int(offsets[-1])]
    if assignments.slot_map is not None and not has_earlier_pass:  # The rows of skipped experts are arbitrary.
        slots = assignments.slot_map[: len(offsets) - 1].repeat_interleave(offsets.diff())
        defined_rows = defined_rows[slots >= 0]
    assert_rows_close(actual[defined_rows], expected[defined_rows])
    # The arbitrary rows could hold NaN, which would fail the next operation's check. The reference's rows replace them.
    return expected.index_put((defined_rows,), actual[defined_rows])


def check_plan_expert_moves(launcher, reference, expert_offsets, residency, all_staged):
    expected = clone_tensors(residency)
    reference(expert_offsets, expected, all_staged)
    launcher(expert_offsets, residency, all_staged)
    torch.testing.assert_close(residency._asdict(), expected._asdict(), atol=0, rtol=0)


def check_move_experts(launcher, reference, device_experts, host_experts, residency):
    expected_device_experts = device_experts.clone()
    expected_host_experts = host_experts.clone()
    reference(expected_device_experts, expected_host_experts, residency)
    launcher(device_experts, host_experts, residency)
    assert torch.equal(device_experts, expected_device_experts)
    assert torch.equal(host_experts, expected_host_experts)


CHECKS = {
    "group_by_expert": check_group_by_expert,
    "moe_down": check_moe_down,
    "moe_matmul": check_moe_matmul,
    "move_experts": check_move_experts,
    "plan_expert_moves": check_plan_expert_moves,
    "quantize_rows": check_exact_outputs,
    "route": check_route,
    "swiglu": check_swiglu,
}
STATELESS_OPERATIONS = {"moe_combine", "moe_down", "moe_matmul", "quantize_rows", "swiglu"}
