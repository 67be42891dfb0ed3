"""A model that needs an expert cache, with random weights and synthetic routing: its steps, and how it adapts.

The cases are those of `rorqual bench forward`, on one load of the model.
"""

import argparse
import json
import logging
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from rorqual.bench.forward.measure import Bench
from rorqual.bench.forward.options import Options, Sizing
from rorqual.bench.forward.report import Report
from rorqual.bench.forward.synthetic_batch import Scene
from rorqual.bench.forward.timing import ExactStep
from rorqual.bench.shapes import BenchCase, parse_case
from rorqual.config import EngineConfig
from rorqual.logs import configure_logging
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import Mesh

CASES = "1@8192", "32*1@8192", "8192"
WINDOWS = {"32*1@8192": (0, 128, 512, 2048, 4096, 6144), "1@8192": (0, 16, 128, 512)}  # in tokens after the change


def recovery(bench: Bench, case: BenchCase, edges: tuple[int, ...]) -> None:
    """Every layer's order of popularity is drawn anew."""
    parts = bench.sizing, bench.sampling, bench.cache, bench.routing, bench.architecture.decoder_reach
    scene = Scene(case, bench.runner, *parts)
    step = ExactStep(scene, bench.options)
    bench.routing.shuffle()
    for start, end in pairwise(edges):
        before = bench.runner.expert_traffic()
        step.times([scene.draw() for _ in range((end - start) // scene.tokens - 1)])  # it adds one in front
        print(f"{case.name}, tokens {start} to {end}: hit rate {bench.traffic_since(before)['hit_rate']:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the model's config.json")
    parser.add_argument("--options", type=json.loads, default={}, help="further engine options, as JSON")
    args = parser.parse_args()
    configure_logging(logging.INFO)
    cases, sizing = {name: parse_case(name) for name in CASES}, Sizing(0, 0, False)
    config = EngineConfig(model=str(args.folder), load_format="dummy", **args.options)
    config, options = sizing.engine_for([*cases.values()], config, (256, 8192)), Options(0, routing="zipf")
    bench = Bench(config, args.folder, ModelLoader(config, args.folder), sizing, options, Mesh())

    def measure(routing: str, decodes: int, prompts: int) -> None:
        print(f"{routing} routing")
        bench.routing.mode, report = routing, Report(list(CASES), None, False)
        for case in cases.values():
            bench.options = replace(options, iters=decodes if case.requests[0].is_decode else prompts, samples=2)
            report.add(bench.measure(case), None, 0)

    measure("zipf", 30, 2)
    print("after popularity changes")
    with bench.runner.inference_context():
        for name, edges in WINDOWS.items():
            recovery(bench, cases[name], edges)
    measure("balanced", 5, 2)


if __name__ == "__main__":
    main()
