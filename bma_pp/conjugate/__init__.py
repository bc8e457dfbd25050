"""Conjugate updates on arrays, for many values of the hyperparameters at once."""
