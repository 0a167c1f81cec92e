"""Finds what a watched step does besides computing its results.

That is looked for once for each `Listing.key`. The step is run a second time, on the same arguments, and whatever this
changes in Python is noted and then undone.
"""

import linecache
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._autograd.graph import as_leaf
from .._nest import Nest, constants, leaves, structure, tree_map
from .._torch_private import NODE_HOOKING, tensor_hooks_of
from .linearity import why_not_repeatable
from .lines import assigning_lines, is_users_frame, line_naming, parting_line
from .listing import Listing, dense_copy
from .output import without_output
from .python_state import Move, PythonState
from .python_walk import ABSENT
from .recording import FORWARD, Recording
from .trial import Irreversible, apart, unnoticed


@dataclass(frozen=True)
class Effects:
    """What is known of all steps that have the same keys. It holds none of the user's objects."""

    refusal: str = ""  # why no program can stand for such steps
    passing: bool = False  # whether the refusal is only that the next step will differ, as after a lazy set-up
    stored: tuple[str, ...] = ()  # the names of the places in which each step stores tensors
    carries: tuple[str, ...] = ()  # those of them that a later step can read, which makes them state
    assigns: frozenset[str] = frozenset()  # lines that may change something in one call, though they did not in this
    backward_code: bool = False  # whether it has hooks or custom Functions
    lasts: bool = True  # false if the second run took another branch, and so showed nothing
    identity: object = field(default_factory=object, compare=False)  # a short stand-in for the keys
    backward_keys: dict[Any, dict[Any, Any]] = field(default_factory=dict, compare=False)  # see `Listing.backward_key`


def at_line(what: str, line: str) -> str:
    """A reason together with its line, given as "file:number"."""
    return f"{what} at {line}" if line else what


def has_line(reason: str) -> bool:
    return reason.rpartition(":")[2].isdigit()


def quoted(reason: str) -> str:
    """The reason, followed by the text of the line that it ends with."""
    path, _, number = reason.rpartition(" at ")[2].rpartition(":")
    code = linecache.getline(path, int(number)).strip() if number.isdigit() else ""
    return f"{reason}:\n    {code}" if code else f"{reason}."


def examine(listings: Sequence[Listing], roots: Sequence[Any], in_place: Sequence[Move]) -> Effects:
    """The effects of the listed calls. `roots` are the user's objects.

    The calls have written to the tensors of `in_place`. A trial could not undo that, so it gets copies in their places.
    """
    with apart():
        copies = [dense_copy(as_leaf(move.new, move.new.requires_grad)) for move in in_place]
    try:
        for move, copy in zip(in_place, copies, strict=True):
            move.put(copy)
        return _examined(listings, roots, copies)
    finally:
        for move in in_place:
            move.put(move.new)


def _examined(listings: Sequence[Listing], roots: Sequence[Any], written: Sequence[Tensor]) -> Effects:
    for name, what in ("print", "it prints"), ("manual_seed", "it seeds a random generator"):
        if line := line_naming((each.path for each in listings), name):
            return Effects(at_line(what, line))
    for each in listings:
        if (NODE_HOOKING, []) in each.path:  # no listing shows what such a hook does
            what = "it has a backward hook on a module or on a node of the graph, in the function"
            return Effects(at_line(what, first_line(each)))
    with apart(), unnoticed(*roots, thorough=True) as (recorder, python):
        if python.iterates and (line := line_naming((each.path for each in listings), "next", "__next__", "send")):
            return Effects(at_line("it advances an iterator", line))
        try:
            again = []
            recorder.recording.inputs += map(recorder.give, written)
            for listing in listings:
                args = _arguments(listing)
                recorder.recording.inputs += map(recorder.give, leaves(args))
                with without_output(), recorder.operations(backward=False):
                    again.append(Listing(listing.fn, args))
            keys, operands = [each.key for each in again], [list(each.tensors) for each in again]
            with without_output(), recorder.operations(backward=True):
                for each in again:
                    each.backward_key(all_nodes=True)
        except Irreversible as error:
            return Effects(str(error))
        except Exception as error:
            return Effects(f"running it once more raised {error!r}", passing=True, lasts=False)
        moves = list(python.moves(written).values())
        stores = [move for move in moves if stores_tensors(move)]
        if reason := _tensor_effect(recorder.recording, again):
            return Effects(reason)
        same = keys == [listing.key for listing in listings]
        if change := _python_effect(python, moves, stores):
            settles = not same and all(holds_only_tensors(move.new) for move in moves) and not python.probed()
            return Effects(at_line(change[0], _line_changing(python, listings, change[1])), passing=settles)
        if not same:
            lasts = [each.outcomes for each in again] == [listing.outcomes for listing in listings]
            lines = [parting_line(ours.path, theirs.path) for ours, theirs in zip(listings, again, strict=True)]
            return Effects(at_line("its steps differ", max(lines) or first_line(listings[0])), True, lasts=lasts)
        old = {id(tensor) for move in stores for tensor in leaves(move.old)}
        for first, second, tensors in zip(listings, again, operands, strict=True):
            if _operands_differ(first, second, tensors, old):
                what = "it uses a number or a tensor that changes from step to step, in the function"
                return Effects(at_line(what, first_line(first)))
        return _harmless(recorder.recording, again, stores, python.callbacks())


def _arguments(listing: Listing) -> Nest:
    return tree_map(lambda leaf: dense_copy(as_leaf(leaf, leaf.requires_grad)), listing.args)


def _harmless(recording: Recording, again: Sequence[Listing], stores: list[Move], callbacks: list[str]) -> Effects:
    """The effects of a step that at most stores tensors."""
    old = {id(tensor) for move in stores for tensor in leaves(move.old)}
    carried = [index for index, root in enumerate(recording.roots) if id(root.tensor) in old]
    data = recording.derived([*carried, *(ref.root for ref in recording.inputs)])
    reads = [ref for read in recording.reads if not read.validates for ref in read.refs]
    branches = any(each.outcomes for each in again) and any(ref.root in data for ref in reads)
    used = [*reads, *(ref for op in recording.ops for ref in op.inputs)]
    read = {id(recording.roots[ref.root].tensor) for ref in used}
    read |= {id(tensor) for each in again for tensor in leaves(each.result)}
    read |= {id(tensor) for move in stores for tensor in leaves(move.new)}  # moved from one place to another
    # Another branch may read what this one only stores.
    state = [move for move in stores if branches or any(id(tensor) in read for tensor in leaves(move.old))]
    return Effects(
        stored=tuple(sorted(move.what for move in stores)),
        carries=tuple(sorted(move.what for move in state)),
        assigns=assigning_lines([each.path for each in again], callbacks),
        backward_code=any(each.has_backward_code() for each in again),
    )


def holds_only_tensors(value: Any) -> bool:
    return value is not ABSENT and all(each is None for each in constants(value))


def stores_tensors(move: Move) -> bool:
    """Whether the place has only swapped its tensors for others of the same form."""
    plain = all(isinstance(each, str | int | float | None) for each in constants((move.old, move.new)))
    return plain and bool(leaves(move.new)) and structure(move.old, False) == structure(move.new, False)


def _tensor_effect(recording: Recording, again: Sequence[Listing]) -> str | None:
    for op in recording.ops:
        if any(recording.roots[ref.root].kind == "outside" for ref in op.writes):
            return f"it writes to a tensor outside its state: {op.name} at {op.line}"
    for each in again:
        if any(map(tensor_hooks_of, leaves(each.args))):
            return at_line(
                "it puts a hook on its input or its incoming state", line_naming([each.path], "register_hook")
            )
    return why_not_repeatable(recording)


def _python_effect(python: PythonState, moves: list[Move], stores: list[Move]) -> tuple[str, str] | None:
    """What the step does to Python's state besides storing tensors, and the name of the place that it changes."""
    for what in python.probed():
        return f"it {'draws from' if 'generator' in what else 'changes'} {what}", what
    for move in moves:
        if not any(move is store for store in stores):
            name = move.what if " " in move.what else repr(move.what)
            escapes = len(leaves(move.new)) > len(leaves(move.old))
            return f"it {'keeps a tensor of each step in' if escapes else 'changes'} {name}", move.what
    return None


def _operands_differ(first: Listing, second: Listing, tensors: Sequence[Tensor], stored: set[int]) -> bool:
    """Whether two runs of a step got different operands, though they changed nothing that could be seen."""
    for position, (a, b) in enumerate(zip(first.tensors, tensors, strict=False)):
        if position in first.literals:
            if not torch.allclose(a, b, 0, 0, equal_nan=True):
                return True
        elif a is not b and id(b) not in stored:
            return True
    return first.numbers.get(FORWARD) != second.numbers.get(FORWARD)


def first_line(listing: Listing) -> str:
    return next((f"{code.co_filename}:{code.co_firstlineno}" for code, _ in listing.path), "")


def _line_changing(python: PythonState, listings: Sequence[Listing], what: str) -> str:
    """The line of the user's code that changes `what`, found by running the step again under a tracer."""
    python.restore()
    state, lines, found = PythonState(*python.roots, thorough=True), [""], list[str]()

    def follow(frame: Any, event: str, _: Any) -> Callable[..., Any] | None:
        if found or not is_users_frame(frame):
            return None
        if what in (*state.probed(), *(move.what for move in state.moves().values() if not stores_tensors(move))):
            found.append(lines[-1])
        frame = frame.f_back if event == "return" else frame  # the caller's line goes on
        while frame is not None and not is_users_frame(frame):
            frame = frame.f_back
        if event != "call" and frame is not None:
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return follow

    before = sys.gettrace()
    with unnoticed() as (recorder, _), recorder.operations(backward=False), suppress(Exception):
        try:
            sys.settrace(follow)
            for listing in listings:
                listing.fn(*_arguments(listing))
        finally:
            sys.settrace(before)
    return found[0] if found else line_naming((each.path for each in listings), "register_hook", "apply")
