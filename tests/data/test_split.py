import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import throughtime as tt


@given(length=st.integers(0, 20), steps=st.integers(1, 25), dim=st.sampled_from([0, 1, -1]))
def test_pieces_are_those_of_torch(length, steps, dim):
    x = torch.randn(length, 3).movedim(0, dim)
    pieces = tt.split({"x": x, "rest": (x.numpy(), None)}, steps, dim=dim)
    expected = x.split(steps, dim) if length else []
    assert len(pieces) == len(expected) == len(list(pieces))
    for piece, want in zip(pieces, expected, strict=True):
        assert torch.equal(piece["x"], want)
        assert np.array_equal(piece["rest"][0], want.numpy())
        assert piece["rest"][1] is None


def test_indexing():
    pieces = tt.split(torch.arange(7), 3, dim=0)
    assert pieces[-1].tolist() == [6]
    assert [piece.tolist() for piece in pieces[::2]] == [[0, 1, 2], [6]]


def test_each_piece_has_its_own_backward():
    x = torch.randn(7, 2, dtype=torch.float64, requires_grad=True)
    for piece in tt.split(x, 3, dim=0):
        piece.square().sum().backward()
    assert torch.equal(x.grad, 2 * x)


@pytest.mark.parametrize(
    ("tensors", "steps", "dim", "error", "message"),
    [
        (torch.ones(4), 0, 0, ValueError, "steps must be at least 1, but got 0"),
        (torch.ones(4), 2.0, 0, TypeError, "whole number"),
        (torch.ones(4), 2, 1, ValueError, "no axis dim=1"),
        ((torch.ones(4, 2), torch.ones(5, 2)), 2, 0, ValueError, r"\[\[4, 2\], \[5, 2\]\]"),
        ([1, 2, 3], 2, 0, TypeError, "holds no tensor"),
    ],
)
def test_bad_input(tensors, steps, dim, error, message):
    with pytest.raises(error, match=message):
        tt.split(tensors, steps, dim=dim)
