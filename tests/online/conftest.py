import pytest

import throughtime as tt


@pytest.fixture(params=["compiled", "ordinary"])
def loop(request):
    return request.param


@pytest.fixture
def learner_of(loop):
    """Builds learners that run in each loop in turn."""

    def build(layers, head, **options):
        options = {"window": 4, "backend": "auto" if loop == "compiled" else "torch", **options}
        return tt.OnlineLearner(layers, head, **options)

    return build
