"""The error for input that the user can correct, and helpers that put text from a file into a message."""

from collections.abc import Sequence

COUNT_ROWS = "pass --order oldest-first or --order newest-first to count each row as one step"
ODD_ONE = "is not a date like the others; correct it, or keep only one kind of period"


class InputError(ValueError):
    """A file or an option cannot be used. The message is one line that gives the cause and the fix."""


def quote(text: str) -> str:
    """Show text from a file in a message: on one line, short, and with control characters spelled out."""
    return repr(text if len(text) <= 40 else text[:39] + "…")


def listed(names: Sequence[str]) -> str:
    """Quote the first few names, and count the rest."""
    return ", ".join(map(quote, names[:12])) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def exact(number: float) -> str:
    """Write a number with all its digits, so that it still matches when the user passes it to --missing."""
    return repr(float(number)).removesuffix(".0")


def printable(text: str) -> str:
    """Replace control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else "?" for character in text)
