import runpy
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "frozen_critic.py"))


def test_it_learns_through_the_critic_in_less_memory(script, tmp_path):
    results = script["main"](["--quick", "--out", str(tmp_path)])
    assert results["losses"][-1] < 0.25 * results["losses"][0]
    assert results["pixel error"] < results["still picture"]
    assert results["peak"] < 0.5 * results["plain peak"]
    with Image.open(tmp_path / "frozen_critic.png") as picture:
        assert np.asarray(picture).std() > 10  # not blank


def test_the_peak_counts_what_is_alive_at_once(script):
    def loss_of():
        for _ in range(5):
            torch.ones(1_000_000).add(1)  # two tensors of 4 MB, both freed before the next pair
        return torch.ones((), requires_grad=True)

    assert script["peak_megabytes"](loss_of) == pytest.approx(8, abs=0.1)


def test_it_paints_a_video_file_shorter_than_the_clip(script, tmp_path, capsys):
    path = tmp_path / "square.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=96, height=32)
        for left in (8, 40, 72):
            frame = np.full((32, 96, 3), 60, np.uint8)
            frame[8:24, left : left + 16] = 250, 200, 0
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    losses = script["main"]([str(path), "--quick", "--out", str(tmp_path)])["losses"]
    assert losses[-1] < 0.5 * losses[0] and "on 3 frames" in capsys.readouterr().out


def test_a_file_that_is_no_video_is_refused(script, tmp_path):
    (tmp_path / "notes.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match="Cannot read"):
        script["main"]([str(tmp_path / "notes.mp4")])
