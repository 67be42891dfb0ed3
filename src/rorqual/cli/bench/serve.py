"""`rorqual bench serve`."""

import argparse
import math
import os
import re
from typing import Any

from rorqual.cli.bench.common_flags import POSITIVE_COUNT, add_common_flags, add_dataset_flags, build_workload
from rorqual.cli.flags import number_in_range, parse_json_object
from rorqual.errors import BenchError

SUMMARY = "put a load on any OpenAI-compatible server, and time its streamed replies"

_METRICS = "ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue"
_SECONDS, _RATE, _PENALTY = (
    number_in_range(float, 0, 86400),
    number_in_range(float, 0.001, math.inf),
    number_in_range(float, -2, 2),
)
_SAMPLING = {
    "temperature": number_in_range(float, 0, 100),
    "top_p": number_in_range(float, 0, 1),
    "top_k": number_in_range(int, -1, 2**31 - 1),
    "min_p": number_in_range(float, 0, 1),
    "frequency_penalty": _PENALTY,
    "presence_penalty": _PENALTY,
    "repetition_penalty": number_in_range(float, 0.01, 100),
    "logprobs": number_in_range(int, 0, 2**31 - 1),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    pairs: dict[str, Any] = {"type": _pair, "nargs": "*", "action": "extend", "default": [], "metavar": "KEY=VALUE"}
    add = parser.add_argument_group("server").add_argument
    add("--backend", choices=["openai", "vllm", "openai-chat"], help="default: what --endpoint implies, or openai")
    add("--base-url", metavar="URL", help="replaces --host and --port")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=number_in_range(int, 1, 65535), default=8000, help="default: %(default)s")
    add("--endpoint", metavar="PATH", help="default: /v1/completions, or /v1/chat/completions for openai-chat")
    add("--model", help="default: the first that the server lists")
    add("--served-model-name", metavar="NAME", help="the model's name in requests; default: --model")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--tokenizer", metavar="MODEL", help="a folder or Hugging Face id; default: the model's, if it is found")
    either("--skip-tokenizer-init", action="store_true", help="load no tokenizer")
    add("--trust-remote-code", action=argparse.BooleanOptionalAction, help="no effect: a model's code is never run")
    add("--tokenizer-mode", metavar="MODE", help="no effect: tokenizer.json is always used")
    add("--api-key", metavar="KEY", help="default: $OPENAI_API_KEY")
    add("--header", **pairs, help="further HTTP headers")
    add("--insecure", action="store_true", help="do not verify the server's certificate")
    add("--ready-check-timeout-sec", type=_SECONDS, default=0, metavar="X", help="wait so long for the server to start")

    add_dataset_flags(parser, multi_turn=True)
    add = parser.add_argument_group("load").add_argument
    add(
        "--seed",
        type=number_in_range(int, 0, 2**63 - 1),
        default=0,
        metavar="N",
        help="of prompts and arrivals; default: 0",
    )
    add("--request-rate", type=_RATE, default=math.inf, metavar="X", help="requests a second; default: all at once")
    add("--burstiness", type=_RATE, default=1.0, metavar="X", help="shape of the gaps: 1 is Poisson, inf is even")
    add("--max-concurrency", type=POSITIVE_COUNT, metavar="N", help="most requests, or conversations, under way")
    add("--ramp-up-strategy", choices=["linear", "exponential"], help="raise the rate during the run")
    for end, which in ("start", "first"), ("end", "last"):
        add(
            f"--ramp-up-{end}-rps",
            type=number_in_range(float, 0.001, 10**6),
            metavar="X",
            help=f"rate at the {which} request",
        )
    add("--turn-pause-sec", type=_SECONDS, default=0.0, metavar="X", help="time between a reply and the next turn")

    add = parser.add_argument_group("sampling; the server's defaults apply to the rest").add_argument
    add("--ignore-eos", action=argparse.BooleanOptionalAction, help="default: on for random and multi_turn")
    for name, read in _SAMPLING.items():
        add("--" + name.replace("_", "-"), type=read, metavar="X")
    add(
        "--extra-body",
        type=parse_json_object,
        default={},
        metavar="JSON",
        help="further fields of a request; null removes one",
    )

    add = parser.add_argument_group("results").add_argument
    add("--percentile-metrics", type=_metrics, default="ttft,tpot,itl", metavar="LIST", help=", ".join(_METRICS))
    add("--metric-percentiles", type=_percentiles, default="99", metavar="LIST", help="default: %(default)s")
    add(
        "--goodput", type=_objective, nargs="+", action="extend", default=[], metavar="NAME:MS", help="ttft, tpot, e2el"
    )
    add("--save-result", action="store_true", help="save the results as JSON; the next four imply it")
    add("--save-detailed", action="store_true", help="add each request's lengths, times, text and error")
    add("--append-result", action="store_true", help="add a line to the file")
    add("--result-dir", metavar="FOLDER", help="default: the current one")
    add("--result-filename", metavar="FILE", help="default: LABEL-RATEqps-MODEL-DATE.json")
    add("--label", help="saved in the file, and starts its name")
    add("--metadata", **pairs, help="further keys for the file")
    add_common_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from rorqual.bench.serve.run import run_load_test
    from rorqual.client.http import Address  # --help does without aiohttp

    host = f"[{arguments.host.strip('[]')}]" if ":" in arguments.host else arguments.host
    base = f"http://{host}:{arguments.port}" if arguments.base_url is None else arguments.base_url
    address = Address.parse(base, arguments.endpoint, arguments.backend)
    load = build_workload(arguments, arguments.seed, address.chat)
    _check_ramp(arguments)
    if arguments.turn_pause_sec and load.name != "multi_turn":
        raise BenchError("--turn-pause-sec needs --dataset-name multi_turn")
    sampling = {name: getattr(arguments, name) for name in _SAMPLING if getattr(arguments, name) is not None}
    if address.chat and "logprobs" in sampling:
        sampling |= {"logprobs": True, "top_logprobs": sampling["logprobs"]}
    if arguments.ignore_eos or (arguments.ignore_eos is None and load.name in ("random", "multi_turn")):
        sampling["ignore_eos"] = True
    run_load_test(arguments, load, address, _headers(arguments), sampling)


def _check_ramp(arguments: argparse.Namespace) -> None:
    ramp = arguments.ramp_up_strategy, arguments.ramp_up_start_rps, arguments.ramp_up_end_rps
    if any(ramp) and not all(ramp):
        raise BenchError("--ramp-up-strategy, --ramp-up-start-rps and --ramp-up-end-rps go together")
    if any(ramp) and arguments.request_rate != math.inf:
        raise BenchError("--ramp-up-strategy sets the rate: leave --request-rate out")
    if any(ramp) and ramp[1] > ramp[2]:
        raise BenchError("--ramp-up-start-rps is above --ramp-up-end-rps")


def _headers(arguments: argparse.Namespace) -> dict[str, str]:
    key = (arguments.api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
    headers = ({"authorization": f"Bearer {key}"} if key else {}) | {k.lower(): v for k, v in arguments.header}
    if not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isprintable() for name, value in headers.items()):
        raise BenchError("a --header or the API key holds a character that HTTP does not allow there")
    return headers


def _pair(text: str) -> tuple[str, str]:
    key, sign, value = text.partition("=")
    if not (key.strip() and sign):
        raise argparse.ArgumentTypeError("expected KEY=VALUE")  # not quoted, as it may be a secret
    return key.strip(), value.strip()


def _metrics(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in _METRICS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(_METRICS)}")
    return names


def _percentiles(text: str) -> list[float]:
    return list(map(number_in_range(float, 0, 100), text.split(",")))


def _objective(text: str) -> tuple[str, float]:
    name, _, limit = text.partition(":")
    if name not in ("ttft", "tpot", "e2el"):
        raise argparse.ArgumentTypeError(f"{text!r} is not ttft:MS, tpot:MS or e2el:MS")
    return name, number_in_range(float, 0, 10**12)(limit)
