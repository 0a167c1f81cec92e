"""Lightning and Accelerate end with the weights of a plain loop."""

import copy

import lightning as L
import oracle
import pytest
import torch
import zoo
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from ecosystem.modes import (
    SEGMENTS,
    Model,
    every_mode,
    every_mode_with,
    example,
    inputs,
    learning,
    some_starts,
    stateful,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import throughtime as tt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def no_shared_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@every_mode
def test_lightning_validates_in_mid_stream_and_resumes(window, bounded, tmp_path):
    sequences = [(torch.randn(n, 1), torch.randn(n, 1)) for n in (21, 9, 10)]
    start, x, starts = zoo.remembering(nn.GRU(1, 32)), inputs(torch.float32, frame=(1,)), some_starts()

    class Echo(example("lightning_tbptt")["Echo"]):
        def val_dataloader(self):
            return tt.StreamLoader(sequences, 1, 40)

    def make():
        torch.manual_seed(1)
        rnn = stateful(copy.deepcopy(start), window, bounded, x, starts, backend="torch")
        return Echo(rnn, sequences, batch_size=2, truncated_bptt_steps=7)

    plain = make()
    optimizer, loader = plain.configure_optimizers(), plain.train_dataloader()
    for epoch in range(2):
        loader.set_epoch(epoch)
        for item in loader:
            optimizer.zero_grad()
            plain.training_step(item).backward()
            optimizer.step()

    def fit(resume=None, **options):
        model = make()
        L.Trainer(max_epochs=2, val_check_interval=1, **QUIET, **options).fit(
            model, ckpt_path=resume, weights_only=True
        )
        oracle.close(learning(model), learning(plain), 1e-7)

    after_validation = ModelCheckpoint(tmp_path, "validation {step}", save_top_k=-1, save_on_train_epoch_end=False)
    fit(callbacks=[after_validation, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)])
    for name in ("step=2", "step=3", "validation step=3", "validation step=4"):  # an epoch has three steps
        fit(tmp_path / f"{name}.ckpt", enable_checkpointing=False)


def test_the_lightning_example_learns_and_resumes(tmp_path):
    main = example("lightning_tbptt")["main"]
    first = main(["--quick", "--epochs", "1", "--out", str(tmp_path)])
    assert main(["--quick", "--epochs", "2", "--out", str(tmp_path), "--resume", str(tmp_path / "last.ckpt")]) < first
    assert first < 0.9


@every_mode_with("precision", "no", "bf16")
def test_accelerate_accumulates(precision, window, bounded):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision=precision)
    x, target, starts = inputs(torch.float32), inputs(torch.float32, frame=(2,)), some_starts()
    with accelerator.autocast():
        model = Model(stateful(zoo.make("lstm", torch.float32), window, bounded, x, starts))
    before = [weight.detach().clone() for weight in learning(model)]
    expected = [(a + b) / 2 for a, b in zip(*(model.expected(x, target, at, starts) for at in SEGMENTS), strict=True)]
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    for at in SEGMENTS:
        with accelerator.accumulate(model):
            accelerator.backward(model(x[at], target[at], starts[at]))
            optimizer.step()
            optimizer.zero_grad()
    tolerance = 0.05 if precision == "bf16" else None
    oracle.close([old - new for old, new in zip(before, learning(model), strict=True)], expected, tolerance)


def test_the_accelerate_example_resumes_exactly(tmp_path):
    def run(*options):
        return example("accelerate_tbptt")["main"](["--quick", "--out", str(tmp_path), *options])

    unbroken = run("--epochs", "2")
    assert run("--epochs", "1") > unbroken
    assert run("--epochs", "2", "--resume") == unbroken < 0.8
