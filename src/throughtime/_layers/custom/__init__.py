"""Layers that run the user's own Python code, and their traces."""
