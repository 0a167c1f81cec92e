"""The backward pass of a program where some outputs have no cotangent, because the loss does not use them.

Autograd skips what only such an output needs. Sending zeros through it instead would turn an infinite slope into NaN,
and would give a weight that only it uses a gradient of zero in place of None.
"""

import dataclasses

import numpy as np

from .program import PRIMITIVES, Node, Program


def pruned(
    program: Program, no_dy: np.ndarray, no_dstate: np.ndarray, saved: tuple[int, ...]
) -> tuple[Program, set[int], np.ndarray]:
    """Drop what no gradient reaches. `no_dy` and `no_dstate` flag the columns that have none.

    Returns a program for the same tape, the sums that stay zero, and the columns of the state that never get a
    gradient.
    """
    assert program.dstate is not None
    varying = program.depending_on("dy", "dstate")
    while True:  # a part of the state stays without a cotangent only if no step gives it one
        absent = _absent(program, varying, no_dy, no_dstate)
        if not (no_dstate & ~absent[program.dstate]).any():
            break
        no_dstate = no_dstate & absent[program.dstate]
    gone = {index for index in varying if absent[index].all()}
    unreached = {i for i, each in enumerate(program.sums) if not gone.isdisjoint(each.args)}
    nodes = list(program.nodes)
    computing = [index for index in gone if nodes[index].args and nodes[index].op != "slice"]
    for index in computing:
        width = nodes[index].width
        nodes[index] = Node("repeat", (0,), width, width) if width > 1 else nodes[0]
    return dataclasses.replace(program, nodes=tuple(nodes), saved=saved) if computing else program, unreached, no_dstate


def _absent(program: Program, varying: set[int], no_dy: np.ndarray, no_dstate: np.ndarray) -> list[np.ndarray]:
    """For each node, the columns that no cotangent reaches."""
    found: list[np.ndarray] = []
    for index, (op, args, width, detail) in enumerate(program.nodes):
        given = [found[arg] for arg in args]
        if op in ("dy", "dstate"):
            flags = no_dy if op == "dy" else no_dstate
        elif index not in varying:
            flags = np.ones(width, bool)
        elif op in PRIMITIVES:
            flags = np.logical_and.reduce([np.broadcast_to(each, width) for each in given])
        elif op in ("slice", "gather"):
            flags = given[0][detail : detail + width] if op == "slice" else given[0][list(detail)]
        elif op in ("cat", "repeat"):
            flags = np.concatenate(given).repeat(detail or 1)
        else:
            flags = np.full(width, given[0].all())
        found.append(flags)
    return found
