"""Turns the user's modules into `Layer` objects, which can run steps and pull cotangents back through them."""
