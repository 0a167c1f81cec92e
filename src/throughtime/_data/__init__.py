"""Cutting and packing streams."""
