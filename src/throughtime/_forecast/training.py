"""Truncated BPTT on the training part, and the choice of a model on the validation part."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

import throughtime as tt

from .model import Features, Model
from .protocol import Split
from .scoring import score

MAX_BATCH = 32
STEPS = 64  # rows for each update, and so the farthest that a gradient goes back
UPDATES = 300  # for each candidate, whatever the table's size: this bounds the time
CHECK_EVERY = 25
PATIENCE = 6  # checks without a better validation error
LEARNING_RATE = 1e-2
CANDIDATES = ((1, 3), (3, 10), (12, 30))  # seasons over which the level and the profile are averaged
_VALIDATION_VALUES = 30_000  # more would cost more than the training between two checks

Progress = Callable[[float, float], None]  # gets the share that is done and the best validation error so far


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Run on one thread. The updates are so small that more threads would slow them down."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def train(values: np.ndarray, split: Split, horizon: int, season: int, seed: int, progress: Progress) -> Model:
    """Train each of the `CANDIDATES`, and return the checkpoint with the lowest validation error among them all."""
    values = values[: split.train + split.validation]  # from here on the test part cannot be seen
    # Sort the columns by their values, so that the result does not depend on their order in the file.
    values = values[:, np.lexsort(np.nan_to_num(values[: split.train]).astype(np.float32).round(3))]
    best, least = None, math.inf
    for index, (seasons, cycles) in enumerate(CANDIDATES):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = Model(horizon, season, span=seasons * max(season, 4), cycles=cycles)
        own_least, waited = math.inf, 0
        for done, error in _fit(model, values, split, seed):
            if best is None or error < least:
                best, least = copy.deepcopy(model), error
            progress((index + done) / len(CANDIDATES), least)
            own_least, waited = (error, 0) if error < own_least else (own_least, waited + 1)
            if waited == PATIENCE:
                break
    assert best is not None
    tt.reset(best)
    progress(1.0, least)
    return best


def _fit(model: Model, values: np.ndarray, split: Split, seed: int) -> Iterator[tuple[float, float]]:
    """Train one model. At each check, yield the share of the updates that is done and the validation MSE."""
    features = model.prepare(values)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=UPDATES, pct_start=0.1)
    loader = _loader(features, values[: split.train], model.horizon, seed)
    for update, item in enumerate(itertools.islice(_endless(loader), UPDATES), 1):
        seen, future = item.data
        known = item.mask[..., None] & ~future.isnan()
        errors = model(seen, item.starts, item.lengths) - future.nan_to_num()
        loss = (errors.abs() * known).sum() / known.sum().clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if update % CHECK_EVERY == 0 or update in (5, 10):  # a short table overfits early
            yield update / UPDATES, _validate(model, features, values, split)


def _loader(features: Features, train: np.ndarray, horizon: int, seed: int) -> tt.StreamLoader:
    """Serve each column as a sequence of pairs: the features of a row, and the `horizon` values that follow it."""
    rows, columns = train.shape
    padded = torch.tensor(np.concatenate([train[1:], np.full((horizon, columns), np.nan)]), dtype=torch.float32)
    future = padded.unfold(0, horizon, 1)  # a view: [rows, columns, horizon]
    sequences = [(Features(*(part[:rows, n] for part in features)), future[:, n]) for n in range(columns)]
    if train.size > MAX_BATCH * STEPS * UPDATES // 4:  # too long for a few epochs, so shuffle short stretches
        sequences = [piece for sequence in sequences for piece in tt.split(sequence, 8 * STEPS, dim=0)]
    batch_size = min(MAX_BATCH, max(columns, train.size // (4 * STEPS)))
    return tt.StreamLoader(sequences, batch_size, STEPS, shuffle=True, seed=seed, world_size=1)


def _endless(loader: tt.StreamLoader) -> Iterator:
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        yield from loader


def _validate(model: Model, features: Features, values: np.ndarray, split: Split) -> float:
    # If the validation part is long, score only the stretch that ends at its last known value.
    stop = split.train + np.flatnonzero(~np.isnan(values[split.train :]).all(axis=1))[-1] + 1
    stop = max(stop, split.train + model.horizon)
    part = range(split.train, stop)[-(model.horizon + _VALIDATION_VALUES // values.shape[1]) :]
    with tt.fresh(model):
        return score(model.forecaster(features, part.start - 1), values, part, model.horizon).mse
