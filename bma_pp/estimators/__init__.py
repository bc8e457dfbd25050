"""Estimators of the evidence: one file a method, each with ``estimate(spec, settings)``."""
