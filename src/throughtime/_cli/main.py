"""The `throughtime` command: pick a subcommand and run it.

Each subcommand is a module with two functions. `add_parser(subparsers)` declares its options and registers `run`, and
`run(args)` returns the exit status. Slow imports belong inside `run`, so that no command waits for another's libraries.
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
