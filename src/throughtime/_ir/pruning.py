"""The backward pass of a program where some outputs have no cotangent, because the loss does not use them.

Autograd skips what only such an output needs. Sending zeros through it instead would turn an infinite slope into NaN,
and would give a weight that only it uses a gradient of zero in place of None.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import NamedTuple

from .program import Node, Program, downstream


class Reach(NamedTuple):
    """What the cotangents reach within some steps."""

    missed: set[int]  # the nodes that depend only on cotangents that are absent
    sums: set[int]  # those that stay zero
    no_dx: list[bool]
    no_dstate: tuple[bool, ...]  # for the state before the steps


def reach(
    program: Program, never: Sequence[bool], no_dy: Sequence[bool], no_dstate: tuple[bool, ...], steps: int
) -> Reach:
    """`no_dy` and `no_dstate` flag the tensors that have no cotangent. Each step may give one to more of the state.

    `never` flags the tensors of the input and of the state that get no gradient whatever the cotangents.
    """
    nodes, varying, inputs = program.nodes, program.depending_on("dy", "dstate"), len(program.dx)
    entries = {index: (nodes[index].op, nodes[index].detail) for index in varying if not nodes[index].args}
    for _ in range(steps):
        given = {*_columns(program, "dy", program.y, no_dy), *_columns(program, "dstate", program.after, no_dstate)}
        reached = downstream(nodes, (index for index, column in entries.items() if column in given))
        missed = varying - reached
        absent = [flag or end in missed for flag, end in zip(never, (*program.dx, *program.dstate), strict=True)]
        no_dstate = tuple(map(operator.and_, no_dstate, absent[inputs:]))
    terms = enumerate(each.args for each in program.sums)
    sums = {i for i, args in terms if not missed.isdisjoint(args) and reached.isdisjoint(args)}
    return Reach(missed, sums, absent[:inputs], no_dstate)


def pruned(program: Program, missed: set[int], saved: tuple[int, ...]) -> Program:
    """A program for the same tape, with zeros in place of the `missed` nodes."""
    nodes = list(program.nodes)
    computing = [index for index in missed if nodes[index].args and nodes[index].op != "view"]
    for index in computing:
        nodes[index] = Node("literal", (), nodes[index].shape, nodes[index].dtype, "0")
    return dataclasses.replace(program, nodes=tuple(nodes), saved=saved) if computing else program


def _columns(program: Program, op: str, ends: Sequence[int], absent: Sequence[bool]) -> list[tuple[str, int]]:
    return [(op, column) for (_, column), flag in zip(program.side_by_side(ends), absent, strict=True) if not flag]
