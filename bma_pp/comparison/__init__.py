"""Comparing and averaging a set of PyMC models."""
