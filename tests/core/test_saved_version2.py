"""Snapshots, learner states and pickles of version 2 go on with the results that they got when they were saved."""

import oracle
import pytest
import torch
from saved import models, modules2, version2

import throughtime as tt


@pytest.mark.parametrize("name", version2.MODELS)
def test_a_snapshot_and_a_learner_state(name):
    saved = torch.load(version2.SAMPLES, weights_only=True)[name]
    assert saved["snapshot"]["format_version"] == saved["learner"]["format_version"] == 2
    rnn, learner = version2.stateful(name), version2.learner(name)
    rnn.load_state_dict(saved["weights"])
    tt.restore(rnn, saved["snapshot"])
    oracle.close(version2.go_on(rnn), saved["results"], 1e-5)
    learner.load_state_dict(saved["learner"])
    oracle.close(version2.learn_on(learner), saved["predictions"], 1e-5)


@pytest.fixture(scope="module")
def archive():
    return models.read(modules2.ARCHIVE)


@pytest.mark.parametrize("way", ["pickle", "tensors"])
@pytest.mark.parametrize("name", [*modules2.STATEFULS, *modules2.LEARNERS, *modules2.STEPS])
def test_a_model_in_mid_stream(archive, name, way):
    saved = models.stored(archive, f"{name}/tensors")
    if way == "pickle":
        model = models.stored(archive, f"{name}/pickle")
    else:
        model = modules2.new(name)
        model.load_state_dict(saved["state_dict"])
        if "snapshot" in saved:
            tt.restore(model, saved["snapshot"])
    oracle.close(modules2.go_on(name, model), saved["results"], 1e-5)
