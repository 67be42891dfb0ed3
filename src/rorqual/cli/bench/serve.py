"""`rorqual bench serve`."""

import argparse

SUMMARY = "serve"


def add_flags(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    raise NotImplementedError
