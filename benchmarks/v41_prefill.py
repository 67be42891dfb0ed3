"""V4.1 at its real widths and depth, with random weights and fewer experts: what skipping decoder work is worth."""

import argparse
from pathlib import Path

import torch
from v4_steps import measure_decode, measure_prefill

from rorqual.config import EngineConfig
from rorqual.engine.core import EngineCore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the model's config.json")
    parser.add_argument("--experts", type=int, default=64)
    parser.add_argument("--length", type=int, default=131072)
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take longest")
    args = parser.parse_args()
    options = {"load_format": "dummy", "device": "cuda", "max_num_seqs": 32}
    options["hf_overrides"] = {"n_routed_experts": args.experts}
    print(f"{torch.cuda.get_device_name()}, {args.experts} experts")

    core = EngineCore(EngineConfig(model=str(args.folder), **options), args.folder)
    scheduler, reach = core.scheduler, core.scheduler.decoder_reach
    for name, scheduler.decoder_reach, scheduler.kv_cache_manager.keeps_snapshots in (
        ("no skip", 0, True),
        ("exact skip", reach, True),
        ("exact skip, no snapshots (as with no prefix caching)", reach, False),
    ):
        print(f"{name}: ", end="")
        measure_prefill(core, args.length, 1, args.profile and name == "exact skip")
    scheduler.kv_cache_manager.keeps_snapshots = True
    measure_decode(core, [1, 8], args.profile)
    print("after the long prompt: ", end="")
    measure_decode(core, [1], False, args.length)
    core.close()

    core = EngineCore(EngineConfig(model=str(args.folder), swa_bounded_replay=True, **options), args.folder)
    print("bounded replay: ", end="")
    measure_prefill(core, args.length, 1, False)


if __name__ == "__main__":
    main()
