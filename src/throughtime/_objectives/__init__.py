"""Losses, and gradients from outside autograd."""
