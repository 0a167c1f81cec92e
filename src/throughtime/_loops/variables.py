"""The variables of a function whose loop is between two turns, and the turn that shows which of them are state."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from .._autograd.capture_mode import address
from .._eager.state_checks import is_plain
from .._nest import leaves, structure
from .._record.python_walk import ABSENT, EMPTY_CELL
from .._record.recording import written_by
from .._scan.watch import alone
from .._torch_private import DisableTorchFunction, OperationMode
from .iterables import Elements
from .rewriting import Site
from .step import any_changed, containers_of
from .turn import Turn, version


class Variables:
    """Reads and sets them through the closure of `holder`."""

    def __init__(self, site: Site, holder: FunctionType) -> None:
        self.site, self._cells = site, dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))

    def read(self) -> dict[str, Any]:
        """Those that a turn gets."""
        return {
            name: cell.cell_contents if (cell := self._cells[name]) > EMPTY_CELL else ABSENT for name in self.site.given
        }

    def write(self, values: dict[str, Any]) -> None:
        for name in self.site.assigned.intersection(values):
            self._cells[name].cell_contents = values[name]

    def take_over(self, after: dict[str, Any] | None) -> None:
        """Leave them as a turn has left its own."""
        if after is not None:
            self.write(after)
            self.unbind((self.site.handed_on | self.site.deleted) - after.keys())

    def unbind(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(ValueError):
                del self._cells[name].cell_contents


class _Writes(OperationMode):
    """Sees the writes that no version counts: those through ``.data``, and those in inference mode."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():
            self.tensors += leaves(written_by(func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))


class Explored(NamedTuple):
    """A turn that has run for real."""

    turn: Turn
    values: dict[str, Any]  # of the variables, after it
    state: dict[str, Any]  # those that it has changed, and that hold tensors
    settled: bool  # whether they had the same form before
    entering: list[Tensor]  # their tensors then, if so
    careful: bool  # the rest is known only if it was
    written: list[bool]  # for each tensor of a settled state, whether the turn wrote to the one in its place
    overwritten: set[int]  # the storages that it wrote to
    refills: bool  # whether it changed a list or a dict of the state in place


def explore(variables: Variables, body: FunctionType, elements: Elements, number: int, careful: bool) -> Explored:
    """Run a turn. A `careful` one is slower, and also shows what it changes in place."""
    site, before, turn = variables.site, variables.read(), Turn(variables.site)
    tensors = {name: before[name] for name in site.visible if isinstance(before[name], Tensor)}
    versions = {name: version(each) for name, each in tensors.items()}
    held = {name: leaves(before[name]) for name in {*site.handed_on, *tensors}}
    containers = {name: containers_of(before[name]) for name in site.handed_on} if careful else {}
    writes = _Writes() if careful else None
    try:
        with alone() if careful else nullcontext(), writes or nullcontext():
            turn.run(body, before, elements, number)
    finally:
        variables.take_over(turn.variables)
    after, overwritten = variables.read(), {*map(address, writes.tensors if writes else ())}
    changed = {name for name in site.handed_on if after[name] is not before[name]}
    changed |= {name for name, each in tensors.items() if version(each) != versions[name]}
    changed |= {name for name, each in tensors.items() if overwritten and address(each) in overwritten}
    state = {name: after[name] for name in sorted(changed) if leaves(after[name]) and is_plain(after[name])}
    settled = all(structure(before[name], False) == structure(now, False) for name, now in state.items())
    entering = [each for name in state for each in held[name]] if settled else []
    written = [address(each) in overwritten for each in entering]
    refills = any(any_changed(containers.get(name, ())) for name in state)
    return Explored(turn, after, state, settled, entering, careful, written, overwritten, refills)
