"""`throughtime doctor`: run an unchanged script, and name the lines that break its training loop."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="find the line that breaks a training loop",
        description="Run a PyTorch script as python would, and report where its training loop needs mending.",
        epilog="Exit status: 0 if the script succeeded with no error or warning, 1 otherwise, 2 for a wrong call.",
        usage="%(prog)s [-h] [--json FILE] [--steps N] SCRIPT [ARGS ...]",
    )
    parser.add_argument("--json", type=_writable, metavar="FILE", help="also write the findings to FILE")
    parser.add_argument("--steps", type=_positive, metavar="N", help="stop the script after N updates")
    # One argument, because argparse would drop a "--" that follows a separate SCRIPT.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="as given to python")
    parser.set_defaults(run=run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number of updates, got {text!r}")
    return int(text)


def _writable(text: str) -> Path:
    path = Path(text).absolute()  # the script may change the working directory
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: name a file in a folder that exists")
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(f"{text!r} would be overwritten: name the JSON file first, then the script")
    return path


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not os.path.isfile(command[0]) or not os.access(command[0], os.R_OK):
        problem = f"cannot read the script {command[0]!r}" if command else "no script was given"
        print(f"throughtime doctor: error: {problem}. Example: throughtime doctor train.py --epochs 1", file=sys.stderr)
        return 2

    from .doctor_output import show
    from .doctor_script import examine

    report, succeeded = examine(command, args.steps)
    if args.json:
        args.json.write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")
    show(report)
    return 0 if succeeded and report.ok else 1
