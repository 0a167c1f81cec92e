"""Finds a backward pass that adds a gradient of its own, as a custom Function for an activity penalty does.

Such a pass gives a gradient even where the incoming one is zero. That is wrong for a step whose result is discarded,
and it must be added for each output of a sliding window, although it does not depend on any of them.
"""

from collections.abc import Hashable, Sequence

import torch

from .program import PRIMITIVES, REARRANGING, Program, Unsupported


def check_own_gradients(program: Program, keys: Sequence[Hashable], discards_a_step: bool) -> None:
    """Raise `Unsupported` if the program would count such a gradient wrongly. `keys` are those of its operands."""
    if program.linear or program.dx is None or program.dstate is None:
        return
    known, varying = _without_cotangents(program, keys), program.depending_on("dy", "dstate")
    for factors in ((program.dx,), (program.dstate,), *(each.args[each.kind == "scatter" :] for each in program.sums)):
        if all(known[index] != 0 for index in factors) and (discards_a_step or varying.isdisjoint(factors)):
            advice = ", and its first step differs from the others (pass init=)" * discards_a_step
            raise Unsupported(f"its backward pass may give a gradient where the incoming one is zero{advice}")


def _without_cotangents(program: Program, keys: Sequence[Hashable]) -> list[float | None]:
    """For each node, the number in all its columns if the cotangents are zero, or None if that is not known."""
    known: list[float | None] = []
    for op, args, _, detail in program.nodes:
        given, value = [known[arg] for arg in args], None
        if (
            op in ("dy", "dstate")
            or (op == "mul" and 0 in given)
            or (op in ("div", "sum", "product") and given[0] == 0)
        ):
            value = 0.0
        elif op == "literal" or (op == "operand" and isinstance(keys[detail], float)):
            value = detail if op == "literal" else keys[detail]
        elif op in PRIMITIVES and None not in given:
            value = PRIMITIVES[op](*torch.tensor(given, dtype=torch.float64, device="cpu")).item()
        elif op == "where":
            value = given[1 if given[0] else 2] if given[0] is not None or given[1] == given[2] else None
        elif (op in REARRANGING or op == "max") and len(set(given)) == 1:
            value = given[0]
        known.append(value)
    return known
