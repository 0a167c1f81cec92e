import atexit
import sys
import textwrap

import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working directory for scripts that run in this process, and leave nothing behind in it."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    atexit.unregister(getattr(sys.modules.get("throughtime._cli.doctor_script"), "_swap", None))
    for name in {path.stem for path in tmp_path.glob("*.py")}:
        sys.modules.pop(name, None)


@pytest.fixture
def write(folder):
    def write(text, name="train.py"):
        (folder / name).write_text(textwrap.dedent(text))
        return name

    return write
