"""Integrating a density on real vectors: tempering, bridge sampling and lattice sums."""
