"""`rorqual bench compare`."""

import argparse

SUMMARY = "compare"


def add_flags(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    raise NotImplementedError
