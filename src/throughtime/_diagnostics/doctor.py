"""`tt.doctor`: starts the watcher and every check, and collects their findings in a report."""

from __future__ import annotations

import importlib
import pkgutil
import sys
import traceback
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType

from . import findings, notebook
from .observe.check import Check
from .observe.patches import Patches
from .observe.run import Crash, Run
from .observe.sites import Sites
from .observe.updates import StepLimitReached, Updates
from .observe.watcher import Watcher
from .report import Report, rank


def doctor(*, steps: int | None = None, quiet: bool = False) -> AbstractContextManager[Report]:
    """Watch the training code in a `with` block, and report the lines that break it.

    Use it when `backward()` fails, memory grows, or a model does not learn. The code in the block gives the same
    results as it does unwatched, and does not have to use this library. If it raises an exception, the report is
    completed and the exception is passed on. Build the model inside the block if you can, because some findings point
    at the line that created a layer.

    The doctor adds a fixed cost to each torch call. It also reads each result to look for NaN, which makes the CPU
    wait for a GPU. It replays the first forward passes on copies of the weights and the data, for at most ten seconds
    in total, to test rules such as "padding does not affect the loss". It watches only the calling thread, and cannot
    see inside compiled or scripted code.

    Args:
        steps: Leave the block after this many updates of the weights. By default the block runs to its end.
        quiet: Do not show the findings when the block ends. By default they are printed to standard error or, in a
            notebook, shown below the cell.

    Returns:
        A context manager that gives a `Report`, which is filled in when the block ends. Its `findings` are in order of
        importance, and each has a `code`, `severity`, `file`, `line`, `message` and `fix`. Its `ok` is true if there is
        no error and no warning among them.

    Raises:
        ValueError: If `steps` is not a positive integer.

    Example:
        >>> import torch, throughtime as tt
        >>> with tt.doctor(quiet=True) as report:
        ...     layer = torch.nn.Linear(2, 1)
        ...     optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        ...     for x in torch.randn(5, 8, 2):
        ...         layer(x).square().mean().backward()
        ...         optimizer.step()
        >>> [finding.code for finding in report.findings]
        ['never-zeroed']
    """
    return Examination(steps, quiet=quiet)


def checks() -> list[type[Check]]:
    """Every subclass of `Check` that is defined in `findings/`."""
    files = pkgutil.iter_modules(findings.__path__, f"{findings.__name__}.")
    modules = [importlib.import_module(file.name) for file in files]
    return [kind for module in modules for kind in Check.__subclasses__() if kind.__module__ == module.__name__]


class Examination(AbstractContextManager[Report]):
    """One watched run. If `script` is given, the code that enters the block only launches it, and is not the user's."""

    def __init__(self, steps: int | None, *, quiet: bool, script: str | None = None) -> None:
        if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int) or steps < 1):
            raise ValueError(f"steps must be a positive number of updates, or None to watch them all; got {steps!r}.")
        self._steps, self._quiet, self._script = steps, quiet, script

    def __enter__(self) -> Report:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__") == "contextlib":
            frame = frame.f_back
        run = Run(Sites(frame, self._script))
        self._report, self._watcher = Report(), Watcher(run, Updates(run, self._steps))
        self._checks = [kind(run) for kind in checks()]
        for check in self._checks:
            check.subscribe()
        with ExitStack() as stack:
            Patches(self._watcher, stack).install()
            self._stack = stack.pop_all()
        return self._report

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        self._stack.close()
        run, report, guarded = self._watcher.run, self._report, self._watcher.guarded
        report.ending = run.ending = _ending(error)
        if error is not None and report.ending == "crashed":
            frames = list(traceback.walk_tb(trace))[1 if self._script else 0 :]
            guarded(run.notify, "on_crash", Crash(error, run.sites.build(frames), frames))
        guarded(run.notify, "on_end")
        report.findings = rank(finding for check in self._checks for finding in check.findings.values())
        report.updates, report.backward_passes, report.faults = run.updates, run.iteration - 1, run.faults
        run.close()
        del self._watcher, self._checks
        if report.findings and not self._quiet:
            if notebook.shows_html():
                sys.modules["IPython"].display.display(report)
            else:
                print(report, file=sys.stderr)
        return isinstance(error, StepLimitReached) and self._steps is not None and run.updates >= self._steps


def _ending(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    if isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt):
        return "interrupted"
    return (
        "stopped" if isinstance(error, StepLimitReached) else "exited" if isinstance(error, SystemExit) else "crashed"
    )
