import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=400, derandomize=False)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="module")
def old_objects_frozen():
    """Spare the garbage collector from looking at all imported modules and cached programs again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def checked_distributions():
    """The first torch.compile of a process turns these checks off for good, which later tests must not depend on."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True)
def short_calls_compile(request, monkeypatch):
    """Calls of a few steps use programs too, so that quick tests reach them."""
    if request.node.get_closest_marker("short_calls_as_written") is None:
        monkeypatch.setattr("throughtime._layers.build.FEW_STEPS", 0)
