"""Groups of free variables that can be integrated out exactly, given the rest of a model."""
