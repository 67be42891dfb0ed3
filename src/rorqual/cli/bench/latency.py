"""`rorqual bench latency`."""

import argparse

SUMMARY = "latency"


def add_flags(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    raise NotImplementedError
