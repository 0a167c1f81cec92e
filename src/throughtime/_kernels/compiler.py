"""Compiling an entry point once, and keeping it on disk.

Numba's own cache watches only the file that defines the function, and processes that save different variants at once can
mix up their files. So each variant gets a name of its own, from all the kernels' source and the processor.
"""

import functools
import hashlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from .machine import CPU, FEATURES, TRIPLE


class _Notice(event.Listener):
    """Says what the wait is for, if anything is compiled at all."""

    def __init__(self, what: str) -> None:
        self.what, self.said = what, False

    def on_start(self, _: Any) -> None:
        if not self.said and sys.stderr is not None:
            print(
                f"throughtime: compiling {self.what} for this processor (first use only)...",
                file=sys.stderr,
                flush=True,
            )
        self.said = True

    def on_end(self, _: Any) -> None:
        pass


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256(repr((TRIPLE, CPU, FEATURES, numba.__version__)).encode())
    for path in sorted(folder.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def compiled(function: Callable[..., Any], signature: Any, what: str, *, c_callable: bool = False) -> Any:
    """`function` compiled for `signature`, from the disk cache if it is there. It runs without the GIL.

    The result is a Numba dispatcher, or with `c_callable` a ``cfunc``. `what` names it in the line on stderr.
    """
    variant = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    variant.__qualname__ = f"{function.__name__}_{_fingerprint(Path(__file__).parent)}"
    decorator = numba.cfunc if c_callable else functools.partial(numba.njit, nogil=True)
    with event.install_listener("numba:compile", _Notice(what)):
        try:
            return decorator(signature, cache=True, error_model="numpy")(variant)
        except numba.core.errors.NumbaError:
            raise
        except Exception:  # nowhere to write, a full disk or a damaged file: the cache is not worth failing for
            return decorator(signature, error_model="numpy")(variant)
