"""A failure that no other check accounts for."""

from __future__ import annotations

from ..observe.run import Check, Crash


class Unexplained(Check):
    def on_crash(self, crash: Crash) -> None:
        text = str(crash.error).strip().partition("\n")[0][:300]
        message = f"The run failed here in iteration {self.run.iteration}, with {type(crash.error).__name__}: {text}"
        self.report(
            "crash", "error", crash.site.line, message, "Read the traceback: the doctor has found no cause elsewhere."
        )
