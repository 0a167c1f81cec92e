"""`throughtime doctor`: the script runs as under python, and every ending gives a report."""

import json
import subprocess
import sys

import pytest
from doctor.casebook import PRELUDE

from throughtime._cli.main import main

LOOP = f"""{PRELUDE}
net = nn.Linear(2, 1)
opt = adam(net)
for i in range(6):
    opt.zero_grad()
    net(torch.randn(4, 2)).square().mean().backward()
    opt.step()
    print("update", i + 1)
"""
NEVER_ZEROED = LOOP.replace("    opt.zero_grad()\n", "")


def test_a_clean_script_exits_with_zero(write, folder, capsys):
    assert main(["doctor", "--json", "report.json", write(LOOP)]) == 0
    assert json.loads((folder / "report.json").read_text()) == {"findings": []}
    assert "no findings. The run finished after 6 backward passes and 6 updates." in capsys.readouterr().out


def test_a_finding_is_plain_text_in_a_pipe_and_goes_to_json(write, folder, capsys):
    assert main(["doctor", "--json", "report.json", write(NEVER_ZEROED + "import os; os.chdir('..')")]) == 1
    (finding,) = json.loads((folder / "report.json").read_text())["findings"]
    assert list(finding) == ["code", "severity", "file", "line", "message", "fix"]
    assert finding["file"] == str(folder / "train.py")
    assert NEVER_ZEROED.splitlines()[finding["line"] - 1].endswith("mean().backward()")
    out = capsys.readouterr().out
    assert f"train.py:{finding['line']}: warning [never-zeroed]\n    net(torch.randn(4, 2))" in out
    assert out.isascii() and "\x1b" not in out


def test_a_terminal_gets_colour(write, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    main(["doctor", write(NEVER_ZEROED)])
    out = capsys.readouterr().out
    assert "\x1b[" in out and "╭" in out and "never-zeroed" in out


@pytest.mark.parametrize(
    "script",
    [
        LOOP,
        LOOP.replace("opt.step()", "for p in net.parameters(): p.data -= 0.1 * p.grad")
        .replace("opt = adam(net)", "")
        .replace("opt.zero", "net.zero"),
    ],
    ids=["optimizer", "by hand"],
)
def test_steps_stops_after_that_many_updates(script, write, capsys):
    assert main(["doctor", "--steps", "3", write(script)]) == 0
    out = capsys.readouterr().out
    assert "update 3" in out and "update 4" not in out and "was stopped after 3 backward passes and 3 updates" in out


@pytest.mark.parametrize(
    ("ending", "status", "words", "error"),
    [
        ("raise SystemExit", 0, "exited", ""),
        ("raise SystemExit(3)", 1, "exited", ""),
        ("raise SystemExit('no data')", 1, "exited", "no data"),
        ("import signal; signal.raise_signal(signal.SIGINT)", 1, "was interrupted", "KeyboardInterrupt"),
        ("F.mse_loss(torch.ones(2), torch.ones(3))", 1, "crashed", "RuntimeError: The size of tensor a"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_every_ending_gives_the_report(ending, status, words, error, write, capsys):
    assert main(["doctor", write(LOOP + ending)]) == status
    out, err = capsys.readouterr()
    assert f"The run {words} after" in out and error in err and "throughtime" not in err and "overrides" not in err
    assert main(["doctor", write(NEVER_ZEROED + ending)]) == 1
    assert "[never-zeroed]" in capsys.readouterr().out


def test_a_syntax_error_is_reported_at_its_line(write, capsys):
    assert main(["doctor", write("a = 1\nb = (\n")]) == 1
    out, err = capsys.readouterr()
    assert "train.py:2: error [crash]" in out and "SyntaxError" in err


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["absent.py"],
        ["."],
        ["--steps", "0", "train.py"],
        ["--json", "no/folder.json", "train.py"],
        ["--json", "train.py"],
    ],
    ids=" ".join,
)
def test_a_wrong_call_exits_with_two(arguments, write, folder, capsys):
    write("print('ran')")
    try:
        status = main(["doctor", *arguments])
    except SystemExit as leaving:
        status = leaving.code
    out, err = capsys.readouterr()
    assert (status, out) == (2, "") and "error" in err
    assert (folder / "train.py").read_text() == "print('ran')"


def test_a_script_sees_and_prints_what_it_does_under_python(write, folder):
    (folder / "project").mkdir()
    write("VALUE = 7", "project/sibling.py")
    script = write(
        """
        import atexit, pickle, random, sys, torch
        class Config: ...
        def last_words():
            import sibling
            print("exit", sibling.VALUE, sys.argv[0], len(pickle.dumps(Config())), file=sys.stderr)
        atexit.register(last_words)
        print(__name__, __file__, __spec__, __package__, sys.argv, sys.path[0], sorted(globals()), input())
        random.seed(0), torch.manual_seed(0)
        print(random.random(), torch.rand(1))
        torch.tensor(torch.ones(2))
        torch.nn.functional.mse_loss(torch.ones(2), torch.ones(1))
        """,
        "project/train.py",
    )
    arguments = [script, "--steps", "2", "--", "-h"]
    ours = [sys.executable, "-c", "from throughtime._cli.main import main; raise SystemExit(main())", "doctor"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen([*command, *arguments], **pipes) for command in ([sys.executable], ours)]
    (out, err), (watched_out, watched_err) = (run.communicate("typed\n") for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert watched_out.startswith(out + "\nthroughtime doctor: no findings")
    assert watched_err == err and "UserWarning" in err
