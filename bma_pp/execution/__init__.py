"""Seeds, progress bars, and running independent tasks here or elsewhere."""
