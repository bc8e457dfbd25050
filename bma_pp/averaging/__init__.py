"""Weights and mixtures of predictive distributions: arrays in, arrays out."""
