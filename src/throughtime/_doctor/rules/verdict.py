"""Asks every rule, and collects the findings."""

import time
from collections.abc import Callable, Iterator

from ..log.records import Crash, Log
from ..log.sites import Line
from ..report import Finding, rank
from . import (
    broadcasts,
    lengths,
    links,
    memory,
    modes,
    not_finite,
    order,
    outcome,
    outside,
    ranges,
    speed,
    spent_graph,
    state,
    streams,
)
from .cause import Cause
from .crashes import dtypes, shapes
from .experiments.no_effect import no_effect
from .experiments.suite import experiments

SECONDS = 10.0  # of the watched thread's processor time, for all the replays of a run


def unexplained_crash(log: Log, crash: Crash) -> Iterator[Cause]:
    error, line = crash.error, crash.site.line
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        line = Line(error.filename, error.lineno)
    text = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:300]
    yield Cause("crash", line, f"The script failed here in iteration {log.iteration}, with {text}")


# The first cause that one of these finds is the error of a run that crashed.
CRASH_RULES: list[Callable[[Log, Crash], Iterator[Cause]]] = [
    streams.stream_crash,
    spent_graph.spent_graph_crash,
    memory.write_crash,
    links.no_graph_crash,
    not_finite.not_finite_crash,
    ranges.domain_crash,
    dtypes.type_crash,
    lengths.count_crash,
    shapes.shape_crash,
    unexplained_crash,
]
RULES: list[Callable[[Log], Iterator[Cause]]] = [
    spent_graph.spent_graph,
    state.edges,
    state.cut_chains,
    state.between_samples,
    state.between_episodes,
    streams.streams,
    links.starved_weights,
    links.no_optimizer,
    links.constant_terms,
    links.dropped_losses,
    order.order_of_events,
    order.idle_optimizer,
    order.stale_autocast,
    memory.silent_writes,
    memory.evaluation_graphs,
    memory.training_graphs,
    modes.frozen_batchnorm,
    modes.dropout_off,
    modes.random_evaluation,
    broadcasts.loss_broadcasts,
    broadcasts.flags_as_indices,
    ranges.loss_inputs,
    ranges.input_ranges,
    lengths.lengths,
    not_finite.not_finite,
    outside.outside_gradients,
    experiments,
    no_effect,
    outcome.outcome,
    speed.python_loop,
]


def findings_of(log: Log) -> list[Finding]:
    """What the rules find in a log, most important first. An exception in a rule is logged, and not raised."""

    def ask(rule: Callable[..., Iterator[Cause]], *details: object) -> Iterator[Cause]:
        try:
            yield from rule(log, *details)
        except Exception:
            log.note_fault()

    log.deadline = time.thread_time() + SECONDS
    errors = (cause for rule in CRASH_RULES if log.crash for cause in ask(rule, log.crash))
    found = [cause.finding(fatal=True) for cause in [next(errors, None)] if cause]
    return rank(found + [cause.finding(fatal=False) for rule in RULES for cause in ask(rule)])
