"""Checks and times rorqual's kernels beside DeepGEMM, FlashMLA, three top-k kernels and Humming, on a Hopper GPU."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import torch

from . import libraries
from .jobs import WAVES, run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the peers")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="of jobs, such as 'indexer decode'")
    parser.add_argument("--output-json", type=Path, help="saved after every case")
    args, rows, failures, ratios = parser.parse_args(), [], [], defaultdict(list)
    waves = [{name: job for name, job in wave.items() if name.startswith(tuple(args.only))} for wave in WAVES]
    if not any(waves):
        parser.error(f"no job matches; there are {', '.join(name for wave in WAVES for name in wave)}")
    with tempfile.TemporaryDirectory() as scratch:
        root = libraries.find(args.folder, Path(scratch))
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            sys.exit("the peers need a Hopper GPU")
        print(
            f"{torch.cuda.get_device_name()}\noperation | shape | floor, us | best peers | rorqual | ratio | its error"
        )
        for row in (row for wave in waves for row in run(wave, root, failures)):
            rows.append(row)
            ratios[row["operation"]].append(row["ratio"])
            where, results = f"{row['operation']} | {row['shape']}", row["entrants"]
            failures += [f"{where}: {name} is wrong" for name, result in results.items() if not result["right"]]
            times = f"{row['floor_us']:.1f} | {row['peer_us']:.1f} ({' + '.join(row['best'])}) | {row['us']:.1f}"
            print(f"{where} | {times} | {row['ratio']:.2f} | {results['rorqual']['error']:.0e}", flush=True)
            if args.output_json:
                args.output_json.write_text(json.dumps(rows, indent=1))
    for operation, own in ratios.items():
        print(f"{operation}: {geometric_mean(own):.2f} of the best peers' time, from {min(own):.2f} to {max(own):.2f}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
