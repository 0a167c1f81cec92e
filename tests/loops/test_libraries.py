"""The loops of other libraries, as they are installed."""

import copy

import pytest
import torch
from loop_models import compiled_turns
from torch import nn

import throughtime as tt


def check(plain, x, pick, turns):
    fast, found = tt.compile(copy.deepcopy(plain)), []
    for model in fast, plain:
        y, weights = pick(model(x)), [each for each in model.parameters() if each.requires_grad]
        found.append((y, torch.autograd.grad(y.square().mean(), weights, allow_unused=True)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)
    assert compiled_turns(fast, x) >= turns


def test_snntorch():
    snntorch = pytest.importorskip("snntorch")

    class Spiking(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights, self.neurons = nn.Linear(5, 7), snntorch.Leaky(beta=0.8)

        def forward(self, x):
            potential, record = self.neurons.init_leaky(), []
            for step in range(len(x)):
                spikes, potential = self.neurons(self.weights(x[step]), potential)
                record.append(spikes + potential)
            return torch.stack(record)

    check(Spiking().double(), 2 * torch.randn(30, 3, 5, dtype=torch.float64), lambda y: y, 27)


@pytest.mark.parametrize("name", ["CfC", "LTC"])
def test_ncps(name):
    model = getattr(pytest.importorskip("ncps.torch"), name)(3, 6)
    check(model, torch.randn(2, 30, 3), lambda y: y[0], 28)


def test_mamba():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=9, hidden_size=8, state_size=4, num_hidden_layers=2)
    check(transformers.MambaModel(config), torch.randint(9, (2, 30)), lambda y: y.last_hidden_state, 56)


@pytest.mark.filterwarnings("ignore")
def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.cell = nn.RNNCell(2, 4)

        def forward(self, x):
            h, states = None, []
            for t in range(x.size(1)):
                states.append(h := self.cell(x[:, t], h))
            return torch.stack(states)

        def training_step(self, x):
            return self(x).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    plain, batches = Learner(), list(torch.randn(3, 5, 30, 2))
    fast, quiet = tt.compile(copy.deepcopy(plain)), {"enable_progress_bar": False, "enable_model_summary": False}
    for model in fast, plain:
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, **quiet)
        trainer.fit(model, *[torch.utils.data.DataLoader(batches, batch_size=None)] * 2)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert compiled_turns(fast, batches[0]) == 29
