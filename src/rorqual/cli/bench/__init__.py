"""`rorqual bench`."""

from importlib import import_module

SUMMARY = "measure speed, and compare results"
COMMANDS = {
    name: import_module(f"{__name__}.{name}") for name in ("forward", "serve", "throughput", "latency", "compare")
}
