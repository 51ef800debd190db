"""The flags that move work to other machines."""

import argparse
import sys


def add_rpc_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("another machine").add_argument
    add("--rpc-tracker", metavar="HOST:PORT", help="build here, and time on this tracker's servers")
    add("--rpc-key", metavar="KEY", help="the key that those servers were started with")


def add_ray_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="spread the work over a Ray cluster: HOST:PORT, or auto"
    )


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
