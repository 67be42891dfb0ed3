"""`rorqual bench forward`."""

import argparse

SUMMARY = "forward"


def add_flags(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    raise NotImplementedError
