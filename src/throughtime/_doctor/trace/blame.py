"""Chooses the line of a finding: the one that last set a value, a size, a weight or a mode, or that cut a graph."""

import sys
from collections.abc import Callable, Iterator

import torch

from ..log import names, source
from ..log.calls import Call, Value
from ..log.functions import DETACHING, JOINS, LEAVING_TORCH, MOVES, WRAPPING
from ..log.records import Crash, Log
from ..log.sites import NOWHERE, Line, Site
from .values import from_outside, origin, source_of


def blame(log: Log, value: Value, has: Callable[[Value], object] | None = None) -> Line:
    """The line that gave a value the property `has`, or else its elements. Rearranging and copying do not count.

    For a value that no call was seen to make, this is the line that assigns its variable.
    """
    made = origin(value, has)[-1] if has else source_of(value, MOVES | JOINS)
    if made.weight and not has:
        return (made.weight.set or made.weight.created).site.line
    line, places = made.call.line, log.crash.site.lines if log.crash else ()
    for file, name in variables_of(log, made) if not made.call else ():
        if not line and ".tensors" not in name:
            line = source.assignment(name, Line(file, sys.maxsize), *(each for each in places if each.file == file))
    return (source.lookup_table(line) if from_outside(made) and not has else NOWHERE) or line


def variables_of(log: Log, value: Value) -> Iterator[tuple[str, str]]:
    """The file and the name of each variable that holds a value's tensor, now that the script has ended."""
    frames = [frame for frame, _ in reversed(log.crash.users)] if log.crash else []
    scopes = [(frame.f_code.co_filename, names.variables(frame)) for frame in frames]
    for file, scope in (*scopes, *log.sites.globals.items()):
        yield from ((file, name) for name, held in names.in_scopes([scope]) if log.tape.values.get(held) is value)


def value_at_crash(log: Log, crash: Crash, tensor: torch.Tensor) -> Value:
    """The `Value` of a tensor at the line that crashed.

    If it was made while the doctor rested, this is the value of the same shape that the line was last seen to get.
    """
    value = log.tape.value(tensor, crash.site)
    if value.call.func:
        return value
    earlier = [x for call in log.calls() if call.site.lines == crash.site.lines for x in call.operands]
    alike = [x for x in earlier if (x.shape, x.dtype, x.graph) == (value.shape, value.dtype, value.graph)]
    return next((x for x in reversed(alike) if x.call.func), value)


def block_line(block: Site | None, site: Site) -> Line:
    """The `with` statement or the decorator that opened a block, such as `no_grad`, in which `site` runs."""
    if block is None:
        return site.caller
    inside = site.lines[len(block.lines) :]
    return (inside and not block.by_user and source.decorator(inside[0])) or block.line


def maker_line(created: Call) -> Line:
    """The innermost line that made a module or a weight, leaving out constructors."""
    return next((line for line in reversed(created.site.lines) if line.function != "__init__"), created.site.line)


def cut_line(cut: Call) -> Line:
    """The line to report for a cut: where gradients were turned off, or the caller of a helper that only detaches."""
    if not cut.gradients and cut.name not in DETACHING:
        return block_line(cut.block, cut.site)
    return next((line for line in reversed(cut.site.lines) if not source.only_detaches(line)), cut.site.line)


def describe_cut(cut: Call) -> tuple[str, str]:
    """The start of a message that says what a cut does, and the fix for it."""
    what = names.quoted(source.subject(cut_line(cut)), "a value")
    if cut.name in DETACHING:
        return f"This line detaches {what} from the graph", "Use the tensor itself, without .detach() or .data."
    if cut.name == "autograd.grad":
        return "This line computes a gradient that cannot itself be differentiated", "Pass create_graph=True."
    if not cut.gradients:
        fix = "Run this code with gradients enabled. To freeze some weights, call requires_grad_(False) on them."
        return "This line disables gradients", fix
    if cut.name in WRAPPING | LEAVING_TORCH:
        fix = "Keep it in the graph: use torch.stack, torch.cat or .to(), without .item(), NumPy or a constructor."
        return f"This line makes a copy of {what} that is not part of the graph", fix
    fix = f"Compute the loss from the values that go into `{cut.name}`, such as the logits."
    return f"This line calls `{cut.name}`, which is not differentiable", fix
