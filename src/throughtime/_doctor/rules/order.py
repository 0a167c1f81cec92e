"""Each gradient should be zeroed, computed, clipped and used, in that order.

What happens to one weight's gradient is spelt as a word, with a letter for each event, and each fault is a pattern.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from ..log.calls import latest, union
from ..log.records import Event, Log
from ..log.sites import Site
from ..trace.blame import block_line
from .cause import Cause

# A backward pass or a step is a capital if the weight had a gradient at that point. Reading one is "r".
_LETTERS = {"backward": "b", "step": "s", "clear": "z", "clip": "c", "scale": "m", "write": "w"}
_REUSED = "[sS][cr]*(B)[^zsS]*([sS])"
_WIPED = "([bB])[bBc]*(z)[^sS]*([sS])?"  # code that reads a gradient first, as a GradScaler does, may mean to drop it
_CLIPPED_IN_TIME = "[bBw][^sSz]*(c)"
_SCALED_IN_TIME = "[bBw][^sSz]*(m)"
_CLIPPED_LATE = "([sSz])[cmr]*(c)"
_SCALED_LATE = "([sS])[cmr]*(m)[^bBsS]*z"  # if the used gradients are not zeroed next, scaling them is momentum

_Words = dict[tuple[str, tuple[Event, ...]], int]  # each word and its events, with the weights that it belongs to


def order_of_events(log: Log) -> Iterator[Cause]:
    words: _Words = defaultdict(int)
    for stretch in log.recorded():
        for weight in log.weights.among(union(event.weights for event in stretch.events)):
            events = tuple(event for event in stretch.events if event.weights & weight.bit and event.action != "grad")
            letters = ((_LETTERS.get(event.action, "r"), event.holding & weight.bit) for event in events)
            words["".join(letter.upper() if held else letter for letter, held in letters), events] |= weight.bit
    for rule in (_never_zeroed, _discarded, _misplaced_clipping):
        yield from rule(log, words)


def _matches(words: _Words, *patterns: str) -> Iterator[tuple[int, list[Event]]]:
    """Each place where a pattern fits, with the weights and the events that its groups stand for."""
    for (word, events), weights in words.items():
        for match in (match for pattern in patterns for match in re.finditer(f"(?={pattern})", word)):
            yield weights, [events[start] for start, _ in match.regs[1:] if start >= 0]


def _never_zeroed(log: Log, words: _Words) -> Iterator[Cause]:
    reused: dict[Site, dict[Event, int]] = defaultdict(lambda: defaultdict(int))
    for weights, (backward, step) in _matches(words, _REUSED):
        reused[step.site][backward] |= weights
    for step_site, passes in (item for item in reused.items() if len(item[1]) > 1):
        site, dirty = next(iter(passes)).site, union(passes.values())
        message = (
            f"The gradients of {log.weights.listed(dirty)} are not zeroed between updates. The update at "
            f"{step_site.line} uses the sum of the new gradient and the earlier ones."
        )
        rare = next((event.site.line for event in log.events("clear") if event.weights & dirty & -dirty), site.line)
        if rare not in site.lines and rare.function in {line.function for line in site.lines}:
            yield Cause("never-zeroed", rare, message, "Move this line into the loop that calls step().")
        else:
            yield Cause("never-zeroed", site.line, message)


def _discarded(log: Log, words: _Words) -> Iterator[Cause]:
    held, inputs = log.weights.where(lambda w: w.held), log.weights.where(lambda w: not w.persistent)
    wiped: dict[Event, int] = defaultdict(int)
    fates: dict[Event, list[Event]] = {}  # for a pass, the event that zeroes its gradients, and the next step if any
    for weights, (backward, *fate) in _matches(words, _WIPED):
        wiped[backward] |= weights
        fates[backward] = fate if weights & held else fates.get(backward, fate)
    # A pass that also gives an input its gradient may be there for that alone.
    training = [event for event in log.events("backward") if event.weights & held and not event.weights & inputs]
    for site, count in Counter(event.site for event in training).items():
        lost = [event for event in training if event.site is site and not event.weights & held & ~wiped[event]]
        if len(lost) < max(2, 0.4 * count):
            continue
        weights, wiper, steps = lost[0].weights & held, fates[lost[-1]][0].site, [s for e in lost for s in fates[e][1:]]
        message = (
            f"The gradients are zeroed at {wiper.line} before any step has used them. So {len(lost)} of the {count} "
            f"recorded backward passes at {site.line} had no effect on {log.weights.listed(weights)}."
        )
        alike = [event for event in log.events("step") if steps and event.site is steps[0].site]
        if not any(weight.stepped for weight in log.weights.among(weights)):
            yield Cause("gradient-discarded", site.line, message, "Call optimizer.step() after this backward pass.")
        elif 2 * sum(not step.holding & event.weights for event in lost for step in fates[event][1:]) > count:
            step = steps[0].site
            line = step.line if alike[0].iteration == 1 else wiper.apart_from(step)[0]
            yield Cause("gradient-discarded", line, f"{message} The step at {step.line} has no gradients to use.")
        elif len(set(steps)) > 1:  # otherwise a warm-up, or a study of the trained model
            # Skipped steps and a trial pass for each new model lose passes too, but not ahead of every step.
            fix = "Zero the gradients only after a step, not between the backward passes that the step should add up."
            yield Cause("gradient-discarded", wiper.line, message, fix, sure=len(set(steps)) >= 0.75 * len(alike))


def _misplaced_clipping(log: Log, words: _Words) -> Iterator[Cause]:
    step, learning = latest(each.step for each in log.updaters), log.weights.where(lambda weight: weight.gradients)
    effective = union(weights for weights, _ in _matches(words, _CLIPPED_IN_TIME))
    # A loop that updates by hand, weight by weight, is in time for each.
    in_time = {event.site for _, (event,) in _matches(words, _CLIPPED_IN_TIME, _SCALED_IN_TIME)}
    late = [(weights & learning, a, b) for weights, (a, b) in _matches(words, _CLIPPED_LATE, _SCALED_LATE)]
    effect = f"All {log.updates} updates were made with unclipped gradients."
    for site, before in {clip.site: before for _, before, clip in late if step and clip.site not in in_time}.items():
        if (weights := union(weights for weights, _, clip in late if clip.site is site)) and not weights & effective:
            when = "the step has used them" if before.action == "step" else "they are zeroed and before backward()"
            message = f"The gradients of {log.weights.listed(weights)} are clipped after {when}. {effect}"
            yield Cause("clip-misplaced", site.apart_from(step.site)[0], message)
    empty = log.events("empty clip")
    if empty and not (late or effective) and log.updates > 1 and log.iteration > 1:
        fix = "Call model.parameters() again here. An iterator is empty once the optimizer has read it."
        yield Cause("clip-misplaced", empty[0].site.line, f"This line gets no weights with a gradient. {effect}", fix)


def idle_optimizer(log: Log) -> Iterator[Cause]:
    """Find an optimizer that never steps while another does, and steps that no backward pass comes before."""
    idle = log.weights.where(lambda w: w.gradients > 2 and w.held and not w.trained and not w.evaluating)
    if idle and (step := latest(updater.step for updater in log.updaters)):
        message = f"{log.weights.listed(idle)} got gradients, but their optimizer never stepped."
        sure = log.ending == "finished"  # otherwise it may have stepped later
        yield Cause("gradient-discarded", step.line, message, "Call step() on that optimizer too.", sure=sure)
    for updater in log.updaters if log.iteration == 1 else ():
        uses = Counter(call.site for call in log.calls() if call.own & updater.weights)
        unused = not any(weight.gradients for weight in log.weights.among(updater.weights))
        # An optimizer of the user's own may need no gradients.
        if updater.stock and unused and min(updater.steps, max(uses.values(), default=0)) > 1:
            message = f"This step ran {updater.steps} times, but never had gradients, because backward() never ran."
            yield Cause("gradient-discarded", updater.step.line, message, "Call loss.backward() before the step.")


def stale_autocast(log: Log) -> Iterator[Cause]:
    """Find an autocast block that uses its copy of a weight both before and after an update of that weight."""
    copied: dict[tuple[object, int], int] = {}  # the update at which a block first used some weights
    trained = union(updater.weights for updater in log.updaters if updater.steps)
    for recorded, call in ((each, call) for each in log.passes() for call in each.fresh if call.own & trained):
        cast = call.weights and call.outputs[0].dtype != call.weights[0].dtype
        if call.autocast and cast and copied.setdefault((call.autocast, call.own), recorded.updates) < recorded.updates:
            message = (
                "This autocast block stays open across several updates, and converts each weight only once. So "
                f"iteration {recorded.iteration} still uses {log.weights.listed(call.own)} as they were at first."
            )
            yield Cause("autocast-spans-steps", block_line(call.autocast.site, call.site), message)
            return
