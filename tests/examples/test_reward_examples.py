import runpy
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def run(name, out, *arguments):
    results = example(name)["main"]([*map(str, arguments), "--quick", "--out", str(out)])
    with Image.open(out / f"{name}.png") as picture:
        assert np.asarray(picture).std() > 10  # not blank
    return results


def write_sequence(folder, separator, count=24):
    """A white square that crosses a dark frame, in the OTB layout."""
    (folder / "img").mkdir()
    for t in range(count):
        frame = np.full((48, 96, 3), 30, np.uint8)
        frame[12:36, 2 * t : 2 * t + 24] = 255
        Image.fromarray(frame).save(folder / "img" / f"{t + 1:04}.jpg")
    lines = [separator.join(map(str, [2 * t + 1, 13, 24, 24])) for t in range(count)]
    (folder / "groundtruth_rect.txt").write_text("\r\n".join(lines) + "\r\n")


def write_video(path, count):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=64, height=48)
        draw, colours = np.random.default_rng(0), 255 * np.array([*np.ndindex(2, 2, 2)], np.uint8)
        sides = [2, 16, 4, 8, 16, 2, 8, 4]  # of each shot's squares, which are in two colours of its own
        patterns = [draw.integers(2, size=(48 // n, 64 // n)).repeat(n, 0).repeat(n, 1) for n in sides]
        shots = [colours[[shot, (shot + 3) % 8]][pattern] for shot, pattern in enumerate(patterns)]
        for t in range(count):
            frame = av.VideoFrame.from_ndarray(shots[int(8 * (t / count) ** 2)], format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def test_the_tracker_learns_from_reward_alone(tmp_path):
    results = run("track", tmp_path)
    assert results["tracker"] > max(0.5, 2 * results["first box"])


def test_the_tracker_learns_an_otb_sequence_through_numpy(tmp_path):
    write_sequence(tmp_path, "\t")
    results = run("track", tmp_path, "--sequence", tmp_path, "--numpy")
    assert results["tracker"] > 1.5 * results["first box"]


@pytest.mark.parametrize("reward", ["closeness", "iou"])
def test_the_trackers_numpy_gradient_is_that_of_reinforce(reward):
    track, truth = example("track"), 0.3 + 0.2 * torch.rand(5, 3, 4)
    mean, gradients = (truth + 0.05 * torch.randn(5, 3, 4)).requires_grad_(), []
    for loss_of in track["loss_by_reinforce"], track["loss_by_numpy"]:
        torch.manual_seed(1)
        gradients += torch.autograd.grad(loss_of(mean, 0.05, lambda boxes: track[reward](boxes, truth.numpy())), mean)
    assert gradients[0].all()
    assert_close(*gradients)


def test_iou_of_known_boxes():
    others = np.array([[0, 0, 2, 2], [1, 0, 2, 2], [0.2, 0.2, 1, 1], [3, 3, 2, 2], [0, 0, -2, -2]])
    assert example("track")["iou"](others, np.array([0, 0, 2, 2])) == pytest.approx([1, 1 / 3, 1 / 4, 0, 0])


@pytest.mark.parametrize("separator", [",", "\t", " ", ", "])
def test_otb_boxes_are_read_with_any_separator(separator, tmp_path):
    write_sequence(tmp_path, separator, count=8)
    frames, boxes = example("track")["read_sequence"](tmp_path, 6, 96)
    assert frames.shape == (6, 1, 3, 48, 96)
    assert_close(boxes[5, 0], torch.tensor([22 / 96, 0.5, 0.25, 0.5]))


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        (None, "must hold groundtruth_rect.txt"),
        ("1,1,4,4\n" * 7, "7 lines of 4 numbers, and img/ has 8"),
        ("x,y,w,h\n" * 8, "four numbers on each line"),
        ("1,1,4,4\n" * 7 + "0,0,0,0\n", "no usable box on line 8"),
    ],
)
def test_a_bad_sequence_is_refused(labels, text, tmp_path):
    write_sequence(tmp_path, ",", count=8)
    path = tmp_path / "groundtruth_rect.txt"
    path.unlink() if labels is None else path.write_text(labels)
    with pytest.raises(SystemExit, match=text):
        run("track", tmp_path, "--sequence", tmp_path)


def test_the_summary_of_a_generated_video_beats_its_rivals(tmp_path):
    results = run("summarize", tmp_path)
    assert results["scorer"] > max(results["evenly spaced"], results["random picks"]) + 0.005
    assert results["mean score"] == pytest.approx(len(results["frames"]) / 48, abs=0.05)


def test_the_summary_of_a_file_repeats_no_shot(tmp_path):
    write_video(tmp_path / "shots.mp4", 56)
    results = run("summarize", tmp_path, tmp_path / "shots.mp4")
    shots = [int(8 * (t / 56) ** 2) for t in results["frames"]]
    assert len(shots) == len(set(shots)) >= 4
    assert results["scorer"] > results["evenly spaced"] + 0.005


def test_a_summary_keeps_to_its_limit(tmp_path, capsys):
    assert len(run("summarize", tmp_path, "--picks", 2)["frames"]) == 2
    with pytest.raises(SystemExit):
        run("summarize", tmp_path, "--picks", 0)
    assert "--picks must be at least 1" in capsys.readouterr().err


@pytest.mark.parametrize("lengths", [[32], [40, 3, 25, 10, 2]])
def test_the_scorer_picks_one_frame_of_each_scene_however_short(lengths):
    torch.manual_seed(0)
    scene = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    features = torch.nn.functional.normalize(torch.randn(len(lengths), 1, 512) + 1, dim=2)[scene]
    choices = example("summarize")["train"](features, 8, 600)(features).mode
    assert scene[choices[choices < len(scene)].unique()].tolist() == list(range(len(lengths)))


def test_resemblance_is_the_cosine_to_the_closest_pick():
    features = torch.nn.functional.normalize(torch.rand(30, 1, 5), dim=2)
    picks = [[2, 9, 27], [4, 30, 4]]  # 30 is an empty slot
    x = features[:, 0]
    expected = [[max(float(frame @ x[t]) for t in row if t < 30) for frame in x] for row in picks]
    assert_close(example("summarize")["resemblance"](features, torch.tensor(picks)), torch.tensor(expected))


def test_a_long_video_is_thinned_evenly_and_a_bad_one_is_refused(tmp_path):
    read_video, path = example("summarize")["read_video"], tmp_path / "shots.avi"
    write_video(path, 70)
    frames, numbers = read_video(path, limit=20, longest_side=32)
    assert frames.shape == (18, 1, 3, 24, 32) and numbers.tolist() == list(range(0, 70, 4))
    write_video(path, 1)
    with pytest.raises(SystemExit, match="needs at least 2"):
        read_video(path)
    with pytest.raises(SystemExit, match="Cannot read"):
        read_video(tmp_path / "absent.mp4")


def test_ppo_needs_its_memory(tmp_path):
    results = run("recurrent_ppo", tmp_path)
    assert results["with memory"] > 1.5 * results["without memory"]


def test_ppo_replays_exactly_what_it_collected():
    ppo, rows = example("recurrent_ppo"), torch.tensor([5, 0, 17])
    agent, poles = ppo["Agent"](remembers=True), ppo["Poles"](ppo["ENVIRONMENTS"], seed=0)
    ppo["collect"](agent, poles)
    state, rollout = ppo["collect"](agent, poles)  # the second rollout begins in the middle of episodes
    observations, starts, actions, log_probs = (part[:, rows] for part in rollout[:4])
    assert starts[1:].any() and not starts[0].all()
    policy, _ = agent.replay(observations, starts, ppo["tt"].select_state(agent.gru, state, rows))
    assert_close(policy.log_prob(actions), log_probs)
