"""Checks that a timed step is repeatable and that its graph matches eager execution. The checks never fail a run."""

from typing import Any

import torch
from torch import Tensor

from rorqual.bench.forward.timing import TimedStep
from rorqual.config import SpeculativeConfig

_MIN_REFERENCE_NORM = 1e-30


def check_step(
    step: TimedStep, num_seqs: int, vocab_size: int, speculative_config: SpeculativeConfig | None
) -> dict[str, Any]:
    """Runs the step twice eagerly and twice through its graph, and returns the checks under vLLM's result keys."""
    eager = step.compute_result(eager=True)
    eager_repeat = step.compute_result(eager=True)
    graph = step.compute_result(eager=False)
    graph_repeat = step.compute_result(eager=False)

    checks: dict[str, Any] = {
        "eager_repeat": _measure_difference(eager_repeat.values, eager.values),
        "graph_vs_eager": _measure_difference(graph.values, eager.values),
        "graph_deterministic": torch.equal(graph.values, graph_repeat.values),
        "finite": bool(graph.values.isfinite().all()),
    }
    if graph.token_ids is not None and graph_repeat.token_ids is not None:
        # Rejected drafts leave negative ids, but every sequence samples at least one token.
        num_sampled = (graph.token_ids >= 0).sum()
        checks["sampler"] = {
            "valid_token_ids": bool(graph.token_ids.max() < vocab_size and num_sampled >= num_seqs),
            "graph_deterministic": torch.equal(graph.token_ids, graph_repeat.token_ids),
        }
    if speculative_config and graph.draft_token_ids is not None and eager.draft_token_ids is not None:
        checks["drafter"] = {
            "method": speculative_config.method,
            "acceptance": "all" if graph.token_ids is None else "sampled",
            "num_draft_tokens": speculative_config.num_speculative_tokens,
            "output_shape": list(graph.draft_token_ids.shape),
            "graph_matches_eager": torch.equal(graph.draft_token_ids, eager.draft_token_ids),
            "valid_token_ids": bool(graph.draft_token_ids.max() < vocab_size),
        }
    return checks


def _measure_difference(actual: Tensor, reference: Tensor) -> dict[str, float | None]:
    """Compares two tensors of the same shape. A figure that is not finite becomes None, since JSON has no NaN."""
    error = actual.float() - reference.float()
    figures = {
        "max_abs": error.abs().max(),
        "relative_rms": error.norm() / reference.float().norm().clamp_min(_MIN_REFERENCE_NORM),
    }
    return {name: float(figure) if figure.isfinite() else None for name, figure in figures.items()}
