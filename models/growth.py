"""What goes with economic growth? All subsets of 41 predictors for 72 countries.

The data and the priors are those of Fernandez, Ley and Steel (2001).
"""

import bma_pp as bma

data = bma.datasets.load("growth")
formula = "y ~ ."
prior = bma.priors.G(41**2)
options = {"model_prior": bma.priors.Uniform()}
seed = 1
