"""Checks, before any turn runs on copies, that nothing else refers to what the turns write to.

A step works on copies of its state, and its outputs are added at the end. That is the same as the loop only if a turn
cannot reach those tensors and lists in a second way.
"""

import builtins
import dis
import functools
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, combinations, pairwise
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.capture_mode import address
from .._eager.loops import holds_shards
from .._eager.state_checks import is_plain
from .._nest import Nest, leaves
from .._record.effects import at_line
from .._record.python_state import PythonState
from .._record.python_walk import Walk
from .plan import NoPlan, Plan
from .rewriting import with_nested
from .series import Entries
from .stacking import place_of
from .step import containers_of
from .variables import Explored

ALIASED = "it writes in place to a tensor that it also reaches in another way"
IDENTITY = "a tensor that it hands on has a second name, and it may compare their identities"
_IDENTIFYING = {"id", "data_ptr", "is_set_to"}
_READS_OUTPUTS = "it can also read the list or the tensor that collects its outputs"


class NeedsCare(Exception):
    """The state has aliases, so a careful turn must show first that none of it is written to."""


class Aliases(NamedTuple):
    shared: list[bool]  # for each tensor in the variables of the state, whether it has an alias
    idle: list[CodeType]  # code that could read the outputs, and that a turn therefore must not run


def storages(tensors: Iterable[Tensor]) -> set[int]:
    return {*map(address, tensors)}


def checked_aliases(python: PythonState, explored: Explored, plan: Plan, entries: list[Nest]) -> Aliases:
    """`python` is all that a step can reach, other than its state and the variables that only collect outputs.

    The explored turn has put the `entries` into lists.
    """
    if holds_shards(python.modules):
        raise NoPlan("FSDP shards a module inside it", declined=True)
    if not python.complete:
        raise NoPlan("it can reach a scripted module, or too many objects to look through")
    state, containers = [*map(address, leaves(explored.state))], containers_of([*explored.state.values()])[1:]
    own, sources, reached = Counter(state), storages(plan.sources()), storages(python.tensors)

    collectors = {id(output.held): output.held for output in plan.outputs}
    lists = {key for key, each in collectors.items() if type(each) is list}
    slots = [address(each) for each in collectors.values() if isinstance(each, Tensor)]
    if any(id(held) in lists for held, _ in containers) or len({*slots} - {*own} - sources) < len(slots):
        raise NoPlan(_READS_OUTPUTS)
    idle = []
    if any(python.reaches([key]) for key in lists) or not reached.isdisjoint(slots):
        idle = _running_methods()  # they may well name `self.outputs`, but a turn does not usually call them again
        walk = Walk(python.roots, False, idle)
        if not (storages(walk.tensors).isdisjoint(slots) and lists.isdisjoint(map(id, walk.containers))):
            raise NoPlan(_READS_OUTPUTS)

    if not is_plain(entries):
        raise NoPlan("it collects objects that are not tensors")
    if any(python.reaches([id(held)]) for held, _ in containers_of(entries)[1:]):
        raise NoPlan("it collects a list or a dict that it can change later")
    if reason := why_not_split(leaves(entries), explored.entering, leaves(explored.state), sources):
        raise NoPlan(reason, passing=explored.turn.branches)

    shared = [own[key] > 1 or key in reached or key in sources for key in state]
    given = any(plan.recent) or any(isinstance(each, Entries) for each in plan.series)
    if (given or any(shared)) and (line := identity_test(python)):
        raise NoPlan(at_line(IDENTITY, line), passing=not given)
    if not explored.careful and (containers or any(shared)):
        raise NeedsCare
    if explored.refills:
        raise NoPlan("it both changes and replaces a list or a dict of its state")
    if any(a and b for a, b in zip(explored.written, shared, strict=False)):
        raise NoPlan(ALIASED)
    if not explored.overwritten.isdisjoint(sources):
        raise NoPlan("it writes to its input")
    return Aliases(shared, idle)


def why_not_split(entries: list[Tensor], old: Sequence[Tensor], new: Sequence[Tensor], lasting: set[int]) -> str:
    """Why it could show, as after a later write, that a turn's state and `entries` of lists are new tensors.

    The turn has changed its state from `old` to `new`, and all turns share the storages `lasting`.
    """
    if any(map(vars, (*entries, *new))):
        return "it sets an attribute of a tensor"
    if any(each.is_leaf and each.requires_grad and address(each) not in lasting for each in entries):
        return "it collects tensors that get a .grad of their own"
    own, entering = storages(entries), storages(old)
    moves = [(address(a), address(b)) for a, b in zip(old, new, strict=False) if address(a) in own]
    if not own.isdisjoint(lasting) or any(a == b for a, b in moves):
        return "it collects a tensor that the turn has not made, and that could be changed later"
    if any(b in own or b in entering for _, b in moves):
        return "it collects the same tensor in two turns"
    if len(own) < len(entries) and any(_overlap(a, b) for a, b in combinations(entries, 2)):
        return "it collects two views of the same elements"
    return ""


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they share elements in another way than a tensor and its ``detach()`` do."""
    if a is b or address(a) != address(b):
        return False
    if place_of(a) == place_of(b) or a.dtype != b.dtype:
        return (a.requires_grad and b.requires_grad) or a.dtype != b.dtype
    marks = torch.zeros(a.untyped_storage().nbytes() // a.element_size(), dtype=torch.bool, device="cpu")
    ours, theirs = (marks.as_strided(each.shape, each.stride(), each.storage_offset()) for each in (a, b))
    ours.fill_(True)
    return bool(theirs.any())


def identity_test(python: PythonState) -> str:
    """A line at which a turn could tell a tensor from its copy. An empty string if there is none."""
    return next(filter(None, map(_identity_test, python.codes)), "")


@functools.lru_cache(4096)
def _identity_test(code: CodeType) -> str:
    if (code.co_name, code.co_filename) == ("__eq__", "<string>"):  # a dataclass compares classes, and itself
        return ""
    for before, step in pairwise(chain.from_iterable(map(dis.get_instructions, with_nested(code)))):
        known = before.opname == "LOAD_CONST" or (before.opname == "LOAD_GLOBAL" and before.argval in vars(builtins))
        if (step.opname == "IS_OP" and not known) or (step.opcode in dis.hasname and step.argval in _IDENTIFYING):
            return f"{code.co_filename}:{step.positions and step.positions.lineno}"
    return ""


def _running_methods() -> list[CodeType]:
    frame: Any = sys._getframe()
    codes = []
    while (frame := frame.f_back) is not None:
        codes.append(frame.f_code)
    return [code for code in codes if code.co_varnames[:1] == ("self",)]
