"""Compiling an entry point once, and keeping it on disk.

Numba's own cache watches only the file that defines the function, and processes that save different variants at once
can mix up their files. So each variant gets a name of its own, from all the kernels' source and the processor.
"""

import contextlib
import hashlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event

from .machine import CPU, FEATURES, TRIPLE


class _Notice(event.Listener):
    """Prints one line on stderr when compiling begins, and nothing if the code comes from the cache."""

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


def _fingerprint(*folders: Path) -> str:
    digest = hashlib.sha256(repr((TRIPLE, CPU, FEATURES, numba.__version__)).encode())
    for path in sorted({path for folder in folders for path in folder.glob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _files(variant: Any) -> list[Path]:
    """The index and the machine code that Numba keeps for this function and this Python."""
    folder = Path(caching.FunctionCache(variant).cache_path)
    return sorted(folder.glob(f"*{variant.__qualname__}-*.py{sys.version_info[0]}{sys.version_info[1]}*.nb[ic]"))


def _checksum(path: Path) -> tuple[Path, bytes]:
    """Where the checksum of a file belongs, and what it is."""
    return path.with_name(f"{path.name}.sha256"), hashlib.sha256(path.read_bytes()).digest()


def _is_intact(variant: Any) -> bool:
    """Whether the cached files match their checksums. Numba runs whatever it loads, so damage would crash it."""
    return all(path.is_file() and path.read_bytes() == expected for path, expected in map(_checksum, _files(variant)))


def compiled(function: Callable[[Any], None], what: str, *used: types.ModuleType) -> Any:
    """`function`, which takes a pointer to int64 words, as a ``cfunc``: from the disk cache if it is there.

    `what` names it in the line on stderr. `used` are modules that it calls, from other folders than its own and this.
    """
    variant = types.FunctionType(function.__code__, function.__globals__)
    files = __file__, function.__code__.co_filename, *(str(module.__file__) for module in used)
    source = _fingerprint(*(Path(file).parent for file in files))
    variant.__qualname__ = f"{function.__name__}_{source}"
    signature = numba.void(numba.types.CPointer(numba.int64))
    with event.install_listener("numba:run_pass", _Notice(what)):
        for damaged in (False, True):
            try:
                if damaged or not _is_intact(variant):
                    caching.FunctionCache(variant).flush()
                entry = numba.cfunc(signature, cache=True, error_model="numpy")(variant)
                with contextlib.suppress(OSError):
                    for path, checksum in () if entry.cache_hits else map(_checksum, _files(variant)):
                        path.write_bytes(checksum)
                return entry
            except numba.core.errors.NumbaError:
                raise
            except (OSError, RuntimeError):  # nowhere to write, or a full disk: the cache is not worth failing for
                break
            except Exception:
                continue
        return numba.cfunc(signature, error_model="numpy")(variant)
