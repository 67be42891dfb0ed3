"""`rorqual plan`."""

import argparse
from typing import TYPE_CHECKING

import msgspec

from rorqual.cli.compat import add_compat_flags, apply_compat_flags
from rorqual.cli.flags import add_engine_flags, build_engine_config, parse_size_flag
from rorqual.escaping import escape
from rorqual.sizes import format_bytes

if TYPE_CHECKING:
    from rorqual.engine.capacity import CapacityReport

SUMMARY = "show memory and cache capacity from config.json alone; needs no GPU"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu-memory", type=parse_size_flag, metavar="SIZE", help="plan for a GPU of this size, such as 80G"
    )
    parser.add_argument(
        "--host-memory", type=parse_size_flag, metavar="SIZE", help="and for this much free host memory"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_flags(parser)
    add_compat_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if the engine would not start."""
    config = apply_compat_flags(build_engine_config(arguments), arguments)
    from rorqual.engine.capacity import DOCUMENT_TOKENS, plan_capacity  # it imports torch, which --help does without

    plan = plan_capacity(config, arguments.gpu_memory, arguments.host_memory)
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(plan)).decode())
    else:
        described = bool(arguments.gpu_memory or arguments.host_memory)
        print(_report(plan, _machine(plan, described), min(DOCUMENT_TOKENS, plan.max_model_len)))
    return 1 if plan.missing else 0


def _machine(plan: "CapacityReport", described: bool) -> str:
    """Says what was checked here, and what is only assumed. Flags have `described` the memory, or not."""
    if plan.compute_capability_assumed:
        return f"assumes an NVIDIA GPU of compute capability {plan.compute_capability} or higher, with its own memory"
    if plan.gpu_name:
        unified = ", sharing the host's memory" if plan.unified_memory else ""
        gpu = f"{plan.gpu_name}, of compute capability {plan.compute_capability}{unified}"
        return f"this one: {gpu}; --gpu-memory plans for another"
    if plan.memory_measured:
        return "this one; --gpu-memory or --host-memory plans for another"
    return "assumes the memory in --host-memory" if described else "assumes enough memory; --device cpu checks this one"


def _report(plan: "CapacityReport", machine: str, document_tokens: int) -> str:
    geometry = (
        f"block size {plan.block_size}, SWA block size {plan.swa_block_size}, match unit {plan.prefix_match_unit}"
    )
    split = {
        "expert cache": f"{format_bytes(plan.expert_cache_bytes)}, for {plan.cached_experts:,} of {plan.total_experts:,}",
        "experts on the host": format_bytes(plan.host_expert_bytes),
        "fetching ahead": "yes" if plan.fetches_experts_ahead else "no: memory is too short for a second buffer",
        "other weights": format_bytes(plan.other_weights_bytes),
    }
    rows = {
        "model": f"{plan.architecture}, {plan.dtype} on {plan.device}; configuration {plan.config_hash}",
        "machine": machine,
        "ranks": f"{plan.ranks}; these are the figures of each" if plan.ranks > 1 else None,
        "weights": format_bytes(plan.weights_bytes),
        **(split if plan.expert_cache_bytes else {}),
        "mapped from files": format_bytes(plan.mapped_bytes) if plan.mapped_bytes else None,
        "scratch": format_bytes(plan.scratch_bytes),
        "of which graphs": format_bytes(plan.graph_bytes) if plan.graph_bytes else None,
        "KV cache": f"{format_bytes(plan.kv_cache_bytes)}, in {plan.pages:,} pages of {plan.page_bytes:,} bytes",
        "geometry": geometry,
        "bytes per token": f"{plan.bytes_per_token:,.10g}",
        "bytes per sequence": f"{plan.bytes_per_sequence:,}",
        "waste": f"{plan.waste_fraction:.2%}",
        "capacity": f"{plan.kv_capacity_tokens:,} tokens, or {plan.max_concurrency:,.2f} x {plan.max_model_len:,}",
        "reusable prefixes": f"{plan.reusable_prefix_tokens:,} tokens, in documents of {document_tokens:,}",
        "decode graphs": " ".join(map(str, plan.decode_graph_sizes)) if plan.graph_bytes else None,
        "would not start": plan.missing and escape(plan.missing),
    }
    return "\n".join(f"{name:20}{value}" for name, value in rows.items() if value)
