"""Backpropagation through time in PyTorch: right, fast and small in memory."""
