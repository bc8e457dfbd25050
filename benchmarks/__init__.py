"""Timings of the public calls, each beside a peer or a baseline in the same run."""
