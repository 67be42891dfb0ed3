"""`rorqual bench throughput`."""

import argparse

SUMMARY = "throughput"


def add_flags(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    raise NotImplementedError
