"""Averaging over the subsets of a regression's terms: from a table to a result."""
