"""Losses that plain autograd cannot give: computed a few frames at a time, or from an outside gradient or a reward."""
