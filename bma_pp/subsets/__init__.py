"""Searches over the subsets of a regression's terms: arrays in, arrays out."""
