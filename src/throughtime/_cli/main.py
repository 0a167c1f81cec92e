"""The `throughtime` command: pick a subcommand and run it.

A command is a module with `add_parser(subparsers)`, which sets `run` as a default, and `run(args)`, which returns
the exit status. It imports what is heavy inside `run`, so that no command pays for another's libraries.
"""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from types import ModuleType

from . import doctor, forecast

COMMANDS: tuple[ModuleType, ...] = (forecast, doctor)
INTERRUPTED = 130  # what a shell reports for a process ended by Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (by default the process's own) and return its exit status."""
    parser = argparse.ArgumentParser(prog="throughtime", description="Backpropagation through time in PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('throughtime')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return INTERRUPTED
