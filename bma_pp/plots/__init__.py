"""Plots of results. Each returns an ArviZ ``PlotCollection`` and shows nothing itself."""
